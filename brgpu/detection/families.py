"""The families of rankers. No other code asks which kind of ranker a detector has.

To add a family, write the four classes that `Family` names, and list them in `FAMILIES`. Training,
files, `--set`, `brgpu info`, Lightning and `Detector.as_module` then work with it.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from brgpu.detection.features import Features
from brgpu.detection.neural.ranking import NeuralRanking
from brgpu.detection.neural.settings import NeuralSettings
from brgpu.detection.objects.words import RegionMaps, WordRanking, WordSettings
from brgpu.detection.ranking import Ranking
from brgpu.detection.settings import CUSTOM, Settings, check_choice
from brgpu.detection.svm.ranking import SvmRanking
from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.svm.words import WordMaps
from brgpu.detection.tokens import Tokens
from brgpu.errors import BrgpuError


@dataclass(frozen=True)
class Family:
    """Rankers that share their settings, their features and their way of learning.

    Attributes:
        rankers: Their names, as `ranker=` takes them.
        settings: Their typed settings, with the presets.
        features: What they see of an image.
        ranking: What scores sets of boxes, once trained.
        learner: The "module:class" of the `Learner` that trains them. It is only named here, so
            that detecting never loads Lightning. It is None if they are not trained.
    """

    rankers: tuple[str, ...]
    settings: type[Settings]
    features: type[Features]
    ranking: type[Ranking[Any]]
    learner: str | None


FAMILIES = [
    Family(
        rankers=("words",),
        settings=WordSettings,
        features=RegionMaps,
        ranking=WordRanking,
        learner=None,
    ),
    Family(
        rankers=("neural",),
        settings=NeuralSettings,
        features=Tokens,
        ranking=NeuralRanking,
        learner="brgpu.detection.training.neural.learner:NeuralLearner",
    ),
    Family(
        rankers=("anchor", "chi2", "gaussian", "linear", CUSTOM),
        settings=SvmSettings,
        features=WordMaps,
        ranking=SvmRanking,
        learner="brgpu.detection.training.svm.learner:SvmLearner",
    ),
]


def family_of(ranker: str) -> Family:
    """Return the family of the ranker with this name."""
    by_ranker = {name: family for family in FAMILIES for name in family.rankers}
    check_choice("ranker", ranker, list(by_ranker))
    return by_ranker[ranker]


def _default_ranker(options: Mapping[str, Any], paper: bool) -> str:
    """Return the neural ranker, unless the options make sense only for an SVM."""
    svm_only = set(SvmSettings.names()) - set(NeuralSettings.names())
    if paper or options.get("features") == "sift" or not svm_only.isdisjoint(options):
        return "anchor"
    return "neural"


def option_defaults() -> dict[str, Any]:
    """Return every option of every family, each with a default that shows its type."""
    defaults: dict[str, Any] = {}
    for family in FAMILIES:
        defaults |= asdict(family.settings.preset(family.rankers[0]))
    return defaults


def choose_settings(options: Mapping[str, Any], *, paper: bool = False) -> Settings:
    """Return a ranker's preset with a user's `options` over it.

    An option that would have no effect is refused, unless it is at its default.

    >>> settings = choose_settings({"ranker": "chi2", "rounds": 2})
    >>> type(settings).__name__, settings.words, settings.rounds
    ('SvmSettings', 100, 2)
    """
    defaults = option_defaults()
    ranker = options.get("ranker", _default_ranker(options, paper))
    preset = family_of(ranker).settings.preset(ranker, paper=paper)
    of_other_families = defaults.keys() - preset.names()
    settings = preset.changed(**{k: v for k, v in options.items() if k not in of_other_families})
    for name in sorted(options.keys() - settings.in_use().keys()):
        if options[name] != defaults[name]:
            raise BrgpuError(
                f"{name} has no effect on the ranker {ranker}, on {settings.features}."
            )
    return settings


def to_stored(settings: Settings) -> dict[str, Any]:
    """Return settings as files hold them: flat, with the other families' at their defaults."""
    return option_defaults() | asdict(settings)


def from_stored(stored: Mapping[str, Any]) -> Settings:
    """Return the settings that a file holds. Those that it is too old to have are at default."""
    kind = family_of(stored["ranker"]).settings
    return kind(**{name: stored[name] for name in kind.names() if name in stored})
