import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import brgpu
from brgpu.storage import bundle as bundles
from brgpu.storage.atomic import replacing
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache

SAMPLE = Bundle(
    {"name": "café", "limit": float("inf")},
    {"a": torch.arange(6.0).view(2, 3).T, "b": torch.ones(0), "c": torch.tensor(2).bfloat16()},
)


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_any_damage_is_named_or_harmless(tmp_path_factory, place, flip, cut):
    path = tmp_path_factory.mktemp("bundle") / "x"
    SAMPLE.save(path, "thing", durable=False)
    content = bytearray(path.read_bytes())
    content[int(place * len(content))] ^= flip
    path.write_bytes(content[: int(place * len(content))] if cut else content)
    try:
        assert Bundle.load(path, "thing").fingerprint() == SAMPLE.fingerprint()
    except brgpu.BrgpuError as error:
        assert str(path) in str(error)


def test_other_kinds_and_later_versions_are_refused(tmp_path, monkeypatch):
    SAMPLE.save(tmp_path / "x", "concept")
    with pytest.raises(brgpu.BrgpuError, match="is a brgpu concept, not a detector"):
        Bundle.load(tmp_path / "x", "detector")
    with pytest.raises(brgpu.BrgpuError, match="exists and is not"):
        SAMPLE.save(tmp_path / "x", "detector")
    monkeypatch.setitem(bundles.VERSIONS, "concept", 0)
    with pytest.raises(brgpu.BrgpuError, match="upgrade brgpu"):
        Bundle.load(tmp_path / "x", "concept")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "x").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "x") as temporary:
        temporary.write_text("ne")
        raise OSError("full")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("x", "old")]


def test_the_cache_mends_a_damaged_entry():
    cache, made = Cache("test"), []
    for _ in range(2):
        for _ in range(2):
            assert (
                cache.get_or_make("x", lambda: made.append(1) or SAMPLE).settings == SAMPLE.settings
            )
        (cache.folder / "x").write_text("damaged")
    assert len(made) == 2
