"""Adding a family of rankers."""

from dataclasses import dataclass, replace

import pytest

import brgpu
from brgpu.detection import families
from brgpu.detection.svm.settings import SvmSettings


@dataclass(frozen=True, kw_only=True)
class EdgeSettings(SvmSettings):
    features: str = "edges"
    blur: float = 1.0
    feature_names = ("edges",)


def test_a_new_family_names_its_own_features_and_options(monkeypatch):
    edges = replace(families.family_of("anchor"), rankers=("edges",), settings=EdgeSettings)
    monkeypatch.setattr(families, "FAMILIES", [*families.FAMILIES, edges])
    settings = brgpu.DetectorModule(ranker="edges", blur=2).settings
    assert settings == EdgeSettings(ranker="edges", blur=2)
    assert families.from_stored(families.to_stored(settings)) == settings
    assert "resolution" not in settings.in_use()
    with pytest.raises(brgpu.BrgpuError, match="Unknown features 'edges'"):
        brgpu.DetectorModule(ranker="anchor", features="edges")
