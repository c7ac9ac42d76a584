"""What wrong marks teach, and how many examples can be learned from."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F

import brgpu
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.learn import learning
from brgpu.svm import linear
from brgpu.svm.dual import Margins
from tests.helpers import python

DOG, CAT = 0, 1


class Pets:
    """Thirty kinds of thing, two of them pets, and words for "a pet" that lean towards dogs."""

    def __init__(self, count):
        centres = F.normalize(torch.randn(31, 256))
        pet = centres[30]
        centres[[DOG, CAT]] = F.normalize(centres[[DOG, CAT]] + pet)
        self.kinds = torch.arange(count) % 30
        self.x = centres[self.kinds] + 0.04 * torch.randn(count, 256)
        self.pool = linear.Pool(self.x[:1024])
        self.words = Concept.blank("pets", "a pet", (pet + 0.6 * centres[DOG])[None])

    def probe(self, weights):
        return self.x[(self.x @ weights).topk(min(50, len(self.x))).indices], len(self.x)

    def scores(self, right=(), wrong=()):
        marked = self.words.marked(self.x[list(right)], self.x[list(wrong)], on_hits=True)
        concept = learning.fit(marked, self.pool, self.probe, "dual")
        return self.x @ concept.weights + concept.bias

    def first(self, scores, k=10):
        return self.kinds[scores.topk(k).indices].tolist()


@pytest.mark.parametrize("count", [600, 6000])
def test_dogs_sink_and_cats_rise_when_ten_dogs_are_marked_wrong(count):
    pets = Pets(count)
    before = pets.scores()
    assert pets.first(before) == [DOG] * 10
    wrong = before.topk(10).indices.tolist()
    after = pets.scores(wrong=wrong)
    assert pets.first(after) == [CAT] * 10
    assert after[wrong].max() < 0 < after[pets.kinds == CAT].median()


def test_each_wrong_mark_goes_further_and_a_right_one_goes_the_same_way():
    pets = Pets(3000)
    dogs = pets.scores().topk(10).indices.tolist()
    steps = [pets.scores(wrong=dogs[:n]) for n in (0, 1, 3, 10)]
    leads = [float(s[pets.kinds == CAT].mean() - s[pets.kinds == DOG].mean()) for s in steps]
    assert leads == sorted(set(leads))
    with_a_cat = pets.scores(right=[CAT], wrong=dogs)
    assert torch.corrcoef(torch.stack([steps[-1], with_a_cat]))[0, 1] > 0.9


def test_wrong_examples_of_something_else_leave_the_best_hits_alone():
    pets = Pets(3000)
    assert pets.first(pets.scores(wrong=range(5, 15)), 50) == [DOG] * 50


def test_wrong_marks_count_against_a_pool_of_true_negatives_too():
    pets = Pets(900)
    outside = linear.Pool(pets.x[pets.kinds > CAT])
    dogs = pets.x[pets.scores().topk(10).indices]
    marked = pets.words.marked(dogs[:0], dogs)
    concept = learning.fit(marked, outside, None, "dual", searched=pets.probe)
    assert pets.first(pets.x @ concept.weights) == [CAT] * 10


@pytest.mark.parametrize("count", [1, 2, 12])
def test_every_item_may_be_marked_wrong(count):
    scores = Pets(count).scores(wrong=range(count))
    assert scores.isfinite().all()


def test_dogs_sink_among_real_photos(data, tmp_path):
    voc = brgpu.Dataset.open(data / "voc-mini", "train")
    photos = {"cat": [], "dog": [], "other": []}
    for image, names in zip(voc.images, voc.labels, strict=True):
        pets = {"cat", "dog"} & set(names)
        if len(pets) < 2:
            photos[pets.pop() if pets else "other"].append(str(image))
    cats = photos["cat"][:10]
    dogs = photos["dog"][:20]
    index = brgpu.Index.build(cats + dogs + photos["other"][:50], tmp_path, device="cpu")
    concept = index.learn("a pet")
    before = index.search(concept, 100)
    wrong = [hit for hit in before if hit.path in dogs][:10]
    after = index.search(index.refine(concept, wrong=wrong), 100)

    def dogs_above_cats(hits):
        """The pairs of an unmarked dog and a cat that are in the wrong order."""
        unmarked = [hit.path for hit in hits if hit.id not in {mark.id for mark in wrong}]
        return sum(a in dogs and b in cats for a, b in itertools.combinations(unmarked, 2))

    assert dogs_above_cats(after) < dogs_above_cats(before) / 4


@pytest.mark.parametrize("overlap", [0.3, 3.0])
def test_solving_in_parts_matches_libsvm(overlap, monkeypatch, device):
    svm = pytest.importorskip("sklearn.svm")
    monkeypatch.setattr(linear, "_WORKING_SET", 128)
    positive = torch.arange(1000) < 300
    x = overlap * torch.randn(1000, 20) + 0.5 * positive[:, None]
    pool = linear.Pool(x[800:].to(device))
    x = pool.standardise(x.to(device))
    signs = 2.0 * positive.to(device) - 1
    weights, bias = pool.fit(x[:800], Margins(signs > 0, signs, torch.ones_like(signs)))
    theirs = svm.SVC(C=1, kernel="linear", tol=1e-5).fit(x.cpu(), positive)
    expected = torch.tensor(theirs.decision_function(x.cpu())).float()
    torch.testing.assert_close((x @ weights + bias).cpu(), expected, atol=0.02, rtol=0)


def test_too_many_examples_are_refused_by_their_number():
    learning.check_example_count(20_000, 768)
    with pytest.raises(brgpu.BrgpuError, match="80,000 examples are over the limit of 20,000"):
        learning.check_example_count(80_000, 768)


UNDER_A_CAP = """
import resource, torch
from dataclasses import replace
from brgpu import BrgpuError, Concept
from brgpu.retrieval.learn import learning

torch.set_num_threads(1)
torch.manual_seed(0)
resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2)
for count, dim in [(20_000, 32_000), (1000, 327_680)]:
    try:
        learning.check_example_count(count, dim)
    except BrgpuError as error:
        print(error)
learning.check_example_count(20_000, 768)
x = torch.randn(20_000, 768)
x[:5000, 0] += 8
concept = replace(Concept.blank("e", None, x[:0]), positives=x[:5000], negatives=x[5000:])
concept = learning.fit(concept, learning.Pool(torch.randn(1024, 768)), None, "dual")
print(int((x @ concept.weights + concept.bias > 0)[:5000].sum()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts all memory against the cap")
def test_under_four_gigabytes_examples_work_or_are_refused_first():
    wide, widest, found = python("-c", UNDER_A_CAP).splitlines()
    assert wide.startswith("20,000 examples of 32,000 dimensions need 13.1 GB")
    assert widest.startswith("1,000 examples of 327,680 dimensions need 7.2 GB")
    assert int(found) > 4950
