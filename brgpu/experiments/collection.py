"""The images of VISOR's experiments (section 4), with stand-ins for those that were not given."""

import json
import random
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.experiments.categories import class_signs
from brgpu.experiments.study import Study
from brgpu.images.walk import File, find_images

_WEB_EXAMPLES, _WRONG_SHARE = 200, 0.2


def _files(folder: Path | None, study: Study) -> list[str]:
    paths = [f.path for f in find_images([folder]) if isinstance(f, File)] if folder else []
    return paths[:20] if study.quick else paths


def _patterns(path: Path | None) -> dict[str, list[str]]:
    try:
        patterns = json.loads(path.read_bytes()) if path else {}
        return {
            name: [own] if isinstance(own, str) else list(own) for name, own in patterns.items()
        }
    except (ValueError, AttributeError, TypeError) as error:
        raise BrgpuError(
            f"{path} should be JSON from class names to lists of patterns: {error}."
        ) from error


@dataclass
class Collection:
    """Paths, and (images, classes) signs as `class_signs` gives them."""

    classes: list[str]
    train: list[str]
    train_signs: Tensor
    test: list[str]
    distractors: list[str]
    signs: Tensor  #: of the test images, then the distractors
    web: list[list[str]]  #: by class
    pool: list[str]
    stand_ins: str

    @classmethod
    def gather(cls, study: Study) -> "Collection":
        """Read the study's folders."""
        classes, train, test = study.classes(), study.split("trainval"), study.split("test")
        paths, signs, patterns = (
            list(map(str, train.images)),
            class_signs(train, classes),
            _patterns(study.ignore),
        )

        def shows(path: str, name: str) -> bool:
            return any(fnmatch(path, f"*{pattern}*") for pattern in patterns.get(name, ()))

        distractors, rng = _files(study.distractors, study), random.Random(0)
        others = torch.tensor([[shows(p, name) - 1 for name in classes] for p in distractors]).view(
            -1, len(classes)
        )
        pool = [
            p for p in _files(study.pool, study) if not any(shows(p, name) for name in patterns)
        ]
        notes = [f"{len(distractors):,} distractors stand in for the paper's 90,694."]

        def draw(label: int, sign: int, count: float) -> list[str]:
            rows = (signs[:, label] == sign).nonzero()[:, 0].tolist()
            return [paths[i] for i in rng.sample(rows, min(len(rows), round(count)))]

        if study.web_examples:
            web = [_files(study.web_examples / name, study)[:_WEB_EXAMPLES] for name in classes]
        else:
            right = [draw(c, 1, (1 - _WRONG_SHARE) * _WEB_EXAMPLES) for c in range(len(classes))]
            web = [
                own + draw(c, -1, len(own) * _WRONG_SHARE / (1 - _WRONG_SHARE))
                for c, own in enumerate(right)
            ]
            notes.append(
                "Up to 200 training images a class, one in five of them wrong, stand in for the "
                "web's."
            )
        if not pool:
            notes.append("Unlabelled training images stand in for a pool from elsewhere.")
        pool = rng.sample(pool or paths, min(10_000, len(pool or paths)))
        notes.append(
            f"The enlarged pool has {len(pool):,} images, and the small one a tenth of them."
        )
        all_signs = torch.cat([class_signs(test, classes), others.long()])
        return cls(
            classes,
            paths,
            signs,
            list(map(str, test.images)),
            distractors,
            all_signs,
            web,
            pool,
            " ".join(notes),
        )
