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

_WEB_EXAMPLES = 200  # for each class
_WRONG_SHARE = 0.2  # of the training images that stand in for those
_POOL_SIZE = 10_000


def _files(folder: Path | None, study: Study) -> list[str]:
    paths = [f.path for f in find_images([folder]) if isinstance(f, File)] if folder else []
    return paths[:20] if study.quick else paths


def _patterns(path: Path | None) -> dict[str, list[str]]:
    try:
        patterns = json.loads(path.read_bytes()) if path else {}
        return {
            name: [given] if isinstance(given, str) else list(given)
            for name, given in patterns.items()
        }
    except (ValueError, AttributeError, TypeError) as error:
        raise BrgpuError(
            f"{path} should be JSON from class names to lists of patterns: {error}."
        ) from error


def _noisy_examples(paths: list[str], signs: Tensor, rng: random.Random) -> list[list[str]]:
    """Draw training images for each class, some of them wrong, as a web search would give."""

    def draw(column: Tensor, sign: int, count: float) -> list[str]:
        rows = (column == sign).nonzero()[:, 0].tolist()
        return [paths[i] for i in rng.sample(rows, min(len(rows), round(count)))]

    right_by_class = [draw(column, 1, (1 - _WRONG_SHARE) * _WEB_EXAMPLES) for column in signs.T]
    return [
        right + draw(column, -1, len(right) * _WRONG_SHARE / (1 - _WRONG_SHARE))
        for column, right in zip(signs.T, right_by_class, strict=True)
    ]


@dataclass
class Collection:
    """The paths of the images, and which classes they show.

    Attributes:
        classes: The classes that are scored.
        train: The images that classifiers are learned from.
        train_signs: Their (images, classes) `class_signs`.
        test, distractors: The images that are searched, in this order.
        signs: Their (images, classes) `class_signs`.
        web: For each class, the examples from the web.
        pool: The images that concepts are learned against.
        stand_ins: Sentences that say which of these differ from the paper's.
    """

    classes: list[str]
    train: list[str]
    train_signs: Tensor
    test: list[str]
    distractors: list[str]
    signs: Tensor
    web: list[list[str]]
    pool: list[str]
    stand_ins: str

    @classmethod
    def gather(cls, study: Study) -> "Collection":
        """Read the study's folders."""
        classes = study.classes()
        train = study.split("trainval")
        test = study.split("test")
        train_paths = list(map(str, train.images))
        train_signs = class_signs(train, classes)
        patterns = _patterns(study.ignore)
        rng = random.Random(0)

        def shows(path: str, name: str) -> bool:
            return any(fnmatch(path, f"*{pattern}*") for pattern in patterns.get(name, ()))

        distractors = _files(study.distractors, study)
        distractor_signs = torch.tensor(
            [[0 if shows(path, name) else -1 for name in classes] for path in distractors],
            dtype=torch.int64,
        ).view(-1, len(classes))
        notes = [f"{len(distractors):,} distractors stand in for the paper's 90,694."]

        if study.web_examples:
            web = [_files(study.web_examples / name, study)[:_WEB_EXAMPLES] for name in classes]
        else:
            web = _noisy_examples(train_paths, train_signs, rng)
            notes.append(
                "Up to 200 training images a class, one in five of them wrong, stand in for the "
                "web's."
            )

        pool = _files(study.pool, study)
        pool = [path for path in pool if not any(shows(path, name) for name in patterns)]
        if not pool:
            pool = train_paths
            notes.append("Unlabelled training images stand in for a pool from elsewhere.")
        pool = rng.sample(pool, min(_POOL_SIZE, len(pool)))
        notes.append(
            f"The enlarged pool has {len(pool):,} images, and the small one a tenth of them."
        )
        return cls(
            classes=classes,
            train=train_paths,
            train_signs=train_signs,
            test=list(map(str, test.images)),
            distractors=distractors,
            signs=torch.cat([class_signs(test, classes), distractor_signs]),
            web=web,
            pool=pool,
            stand_ins=" ".join(notes),
        )
