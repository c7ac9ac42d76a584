"""A concept on one collection, with a probability for each hit.

Each picture of a sample gets a first logit (`prior.py`), which the marks correct (`posterior.py`).
A `Curve` through those then gives any score its probability, so that both have one order.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.retrieval.answers.curve import Curve
from brgpu.retrieval.answers.marks import Judged, MarkedRows, find_judged
from brgpu.retrieval.answers.posterior import MOST_MARKS, Posterior
from brgpu.retrieval.answers.prior import (
    Models,
    Prior,
    box_features,
    load_models,
    make_prior,
    words_kind,
)
from brgpu.retrieval.answers.sample import Sample, by_rank, with_the_rest
from brgpu.retrieval.arguments import SearchOptions
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.evidence import same_vectors
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.search.cascade import WATCHED
from brgpu.retrieval.search.objects import MarkedBoxes
from brgpu.retrieval.search.ranking import Ranking
from brgpu.retrieval.search.scorer import Marked, Ordering, Penalty, concept_scorer
from brgpu.retrieval.search.snapshot import Snapshot

_EACH = 64  # rows of the sample from each doubling of the rank
_PENALTY = 0.5  # the score that a picture loses for each unit of an unwanted thing's logit,
_WARY = 0.5  # from about this far below even odds,
_WARY_OF_PICTURES = 1.5  # or this far where only pictures show it, since they are less sure
_LEAN = 0.5  # the share of an unwanted concept's guide that the cascade's order is turned by


class CalibratedQuery:
    """A concept, ready to be searched for.

    Args:
        concept: With weights for regions, if the snapshot has any; so too what it is `without`.
        snapshot: The collection.
        unmarked_only: Leave out what is marked right, as well as what is wrong.
        models: Others than the shipped ones.
    """

    def __init__(
        self,
        concept: Concept,
        snapshot: Snapshot,
        *,
        unmarked_only: bool = False,
        models: Models | None = None,
    ) -> None:
        self.concept = concept
        self.snapshot = snapshot
        self._certain = concept.with_positives(concept.by_mark) if concept.guessed else concept
        self._models = models or load_models()
        self._curves: dict[bool, Curve] = {} if models else snapshot.memo("curves", concept)
        self._unwanted = [
            CalibratedQuery(other, snapshot, models=models) for other in concept.without
        ]
        penalties = [other._as_penalty() for other in self._unwanted]
        self.scorer = concept_scorer(concept, snapshot, penalties, unmarked_only=unmarked_only)

    def _logits(self, rows: Tensor) -> Tensor:
        pictures = self.scorer.pictures
        return self.curve().logits(pictures.score(rows.to(self.snapshot.device)) + pictures.bias)

    def _as_penalty(self) -> Penalty:
        guide = _LEAN * self.scorer.pictures.guide
        wary = _WARY if len(self.concept.prior) else _WARY_OF_PICTURES
        return Penalty(lambda rows: _PENALTY * F.softplus(self._logits(rows) + wary), guide)

    # Calibration

    @cached_property
    def judged(self) -> Judged:
        """The rows of its examples and marks."""
        return find_judged(self._certain, self.snapshot)

    @cached_property
    def right_rows(self) -> Tensor:
        """Those that are right. One that is known only by its vector is sought among the best."""
        if not len(self._certain.positives):
            return self.judged.right
        rows, _ = self.scorer.pictures.best(WATCHED, None, exact=False)
        vectors = self.snapshot.store.vectors.read(rows)
        is_right = same_vectors(vectors, self._certain.positives.to(vectors.device))
        return torch.cat([self.judged.right, rows[is_right].cpu()]).unique()

    def _sample(self, ordering: Ordering) -> Sample:
        rows, scores = ordering.shortlist
        best = by_rank(rows, scores, _EACH)
        return with_the_rest(best, rows, self.snapshot.typical_rows, self.snapshot.count)

    def _prior_with(self, sample: Sample) -> Prior:
        prior = make_prior(self.concept, self.snapshot, sample, self._models)
        if not self._unwanted:
            return prior

        def excluding(logits: Tensor, rows: Tensor) -> Tensor:
            absent = sum(F.logsigmoid(-other._logits(rows)).cpu() for other in self._unwanted)
            return (F.logsigmoid(logits) + absent).exp().logit(1e-12)

        return prior._replace(
            of_sample=excluding(prior.of_sample, sample.rows),
            of_rows=lambda rows: excluding(prior.of_rows(rows), rows),
        )

    def _posterior_with(self, prior: Prior) -> Posterior:
        marks = self.judged.marks
        step = len(marks.rows) // (MOST_MARKS + 1) + 1
        marks = MarkedRows(*(values[::step] for values in marks))
        return Posterior(self.snapshot, marks, prior.of_rows(marks.rows), prior.doubt)

    def beliefs(self) -> tuple[Prior, Posterior]:
        """Return the pictures' first logits, and what the marks say of their errors."""
        prior = self._prior_with(self._sample(self.scorer.pictures))
        return prior, self._posterior_with(prior)

    def _fit_curve(self, objects: bool) -> Curve:
        ordering = self.scorer.ordering(objects)
        sample = self._sample(ordering)
        prior = self._prior_with(sample)
        logits = prior.of_sample
        if len(self.judged.marks.rows):
            logits = self._posterior_with(prior).logits(sample.rows, logits)
        chances = logits.sigmoid()
        rows = sample.rows.to(self.snapshot.device)
        if objects:
            assert self.scorer.locator
            box = self._models[words_kind(self.concept.encoder, self.snapshot)].box
            assert box is not None
            log_objectness = self.scorer.locator.log_objectness(rows).cpu().double()
            chances *= (box_features(logits, log_objectness) @ box).sigmoid()
        scores = ordering.score(rows).cpu().double() + ordering.bias
        # The weights were fitted to the judged pictures, and score those as they do no others.
        fair = ~torch.isin(sample.rows, torch.cat([self.judged.right, self.judged.wrong]))
        return Curve.through(scores[fair], chances[fair], sample.weights[fair])

    def curve(self, objects: bool = False) -> Curve:
        """Return the curve for the scores of pictures, or of objects."""
        if objects not in self._curves:
            self._curves[objects] = self._fit_curve(objects) if self.snapshot.count else Curve()
        return self._curves[objects]

    # Answers

    def probabilities(self, hits: Sequence[Hit]) -> Tensor:
        """Return the (n,) float64 probabilities of its hits. What is known to be right has 1."""
        concept = self._certain
        objects = bool(hits) and hits[0].region is not None
        if objects:
            is_right = MarkedBoxes(concept.regions, wrong=False, right=True).flags(
                hits, self.snapshot
            )
        else:
            right = Marked(concept.positives, concept.positive_places)
            flags = zip(hits, right.flags(hits, self.snapshot), strict=True)
            is_right = [flag or right.lies_in_run(hit) for hit, flag in flags]
        chances = self.curve(objects)(Hits(hits).scores)
        return chances.masked_fill(torch.tensor(is_right, dtype=torch.bool), 1.0)

    def probabilities_of_rows(self, rows: Tensor) -> Tensor:
        """Return the (n,) probabilities of pictures, with 0 or 1 for those that were judged."""
        chances = self._logits(rows).sigmoid()
        for judged, chance in ((self.right_rows, 1.0), (self.judged.wrong, 0.0)):
            if len(judged):
                chances[torch.isin(rows, judged.to(rows.device))] = chance
        return chances

    def with_probabilities(self, hits: Sequence[Hit]) -> Hits:
        """Return its hits, each with its `probability`."""
        pairs = zip(hits, self.probabilities(hits).tolist() if hits else (), strict=True)
        return Hits(replace(hit, probability=probability) for hit, probability in pairs)

    def best(self, k: int, **options: Unpack[SearchOptions]) -> Hits:
        """`Index.search`."""
        return self.with_probabilities(Ranking(self.snapshot, self.scorer, **options).best(k))

    def matches(self, least: float, **options: Unpack[SearchOptions]) -> Hits:
        """`Index.matches`, from the probability `least`."""
        ranking = Ranking(self.snapshot, self.scorer, **options)
        least_score = self.curve(bool(options.get("objects"))).score_at(least) - 1e-6
        hits = self.with_probabilities(ranking.above(least_score, also=self.right_rows))
        return Hits(hit for hit in hits if (hit.probability or 0) >= least)
