"""Makes the shipped files that regions need: the proposer, the nouns and the code."""

import random
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from brgpu.boxes import box_iou
from brgpu.datasets.dataset import Dataset
from brgpu.detection.objects import nouns
from brgpu.detection.objects.describer import Describer
from brgpu.detection.objects.proposer import SIDE, WEIGHTS, Proposer
from brgpu.detection.objects.regions import REGION_COUNTS
from brgpu.detection.tokens import SPREAD, Tokens
from brgpu.detection.training.neural.crops import Crops
from brgpu.detection.training.neural.losses import dense_loss, ignored_tokens
from brgpu.detection.training.neural.transfer import STARTER
from brgpu.detection.training.targets import Targets
from brgpu.experiments.study import Study, percent
from brgpu.experiments.teacher import with_teachers_boxes
from brgpu.experiments.views import UNTAUGHT, TokenStore, View, draw_views
from brgpu.features.batches import chunks
from brgpu.features.pretrained import Model
from brgpu.images.load import load_image
from brgpu.kernels.linear import fastest_dtype
from brgpu.progress import progress
from brgpu.retrieval.store.regions import CODE, RegionCode
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache

_HELD_OUT = 5  # every fifth COCO photo, from the first, is kept to tune on
_STEPS = 3000
_BATCH = 16
_WARM_UP = 40  # steps
_SAVED_EVERY = 250  # steps
_RATES = (2e-3, 3e-3)  # of Muon, and of AdamW
_WEIGHT_DECAY = 0.1
_CHANNEL_DROPOUT = 0.15
_TOKEN_DROPOUT = 0.05
_CODED_PHOTOS = 800  # whose regions the code is fitted on


def _new_proposer() -> Proposer:
    """All but its first layers start as the shipped ranker's, which learned from VOC alone."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        proposer = Proposer()
    starter = Bundle.load(STARTER, "starter").part("network").tensors
    shared = {name: value for name, value in starter.items() if not name.startswith("body.entry")}
    proposer.network.load_state_dict(shared, strict=False)
    return proposer


def _optimisers(proposer: Proposer) -> list[torch.optim.Optimizer]:
    inner = [*proposer.network.body.parameters(), proposer.narrow.weight, proposer.split.weight]
    matrices = [p for p in inner if p.ndim == 2]
    rest = [p for p in proposer.parameters() if not any(p is matrix for matrix in matrices)]
    return [
        torch.optim.Muon(matrices, weight_decay=_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY),
    ]


def _tokens(views: Sequence[View], store: TokenStore, device: torch.device) -> Tensor:
    return torch.stack([store[view] for view in views]).to(device, fastest_dtype(device)) / SPREAD


def _loss(proposer: Proposer, hidden: Tensor, views: Sequence[View], seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    batch, rows, columns, layers, dim = hidden.shape
    kept_channels = torch.rand(batch, 1, 1, layers, dim, generator=generator) > _CHANNEL_DROPOUT
    hidden *= (kept_channels / (1 - _CHANNEL_DROPOUT)).to(hidden)
    kept_tokens = torch.rand(batch, rows, columns, layers, 1, generator=generator) > _TOKEN_DROPOUT
    hidden *= kept_tokens.to(hidden)
    truth = Targets.padded([view.targets() for view in views], least=1)
    grid = hidden.new_zeros(batch, SIDE // Tokens.step, SIDE // Tokens.step, dtype=torch.bool)
    labels = (values.to(hidden.device) for values in (truth.boxes, truth.classes, truth.counted))
    crops = Crops(grid[..., None], grid, *labels)  # the loss takes only the tokens' shape
    return dense_loss(proposer(hidden), crops, ignored_tokens(crops, 1))


def _train(
    sets: Sequence[Sequence[View]], store: TokenStore, steps: int, device: torch.device
) -> Proposer:
    """Draw views from each set equally. A run that resumes starts its optimisers afresh."""
    proposer = _new_proposer().to(device)
    names = [view.name for views in sets for view in views]
    checkpoints = Cache("proposer", names, steps, _RATES)
    first = 0
    if saved := checkpoints.get("latest"):
        proposer.load_state_dict(saved.tensors)
        first = saved.settings["steps"]
    optimisers = _optimisers(proposer)
    for step in progress(range(first, steps), "Training"):
        share = min((step - first + 1) / _WARM_UP, 1, max(0.01, 1.4 * (1 - step / steps)))
        rng = random.Random(step)
        views = [rng.choice(rng.choice(sets)) for _ in range(_BATCH)]
        _loss(proposer, _tokens(views, store, device), views, step).backward()
        nn.utils.clip_grad_norm_(proposer.parameters(), 10)
        for optimiser, rate in zip(optimisers, _RATES, strict=True):
            optimiser.param_groups[0]["lr"] = share * rate
            optimiser.step()
            optimiser.zero_grad()
        if (step + 1) % _SAVED_EVERY == 0:
            checkpoints.put("latest", Bundle({"steps": step + 1}, proposer.state_dict()))
    return proposer


def _recalls(proposer: Proposer, data: Dataset, store: TokenStore) -> dict[str, list[bool]]:
    """For each class, whether each of its boxes is among the likeliest proposals."""
    found: dict[str, list[bool]] = {}
    views = [View.whole(entry) for entry in data.entries]
    store.fill(views)
    for batch in chunks(views, _BATCH):
        hidden = _tokens(batch, store, proposer.narrow.weight.device)
        proposed = proposer.propose(hidden, REGION_COUNTS["normal"]).boxes.cpu()
        for view, boxes in zip(batch, proposed, strict=True):
            truth = view.entry.boxes / torch.tensor(view.entry.size).tile(2)
            for name, best in zip(view.entry.names, box_iou(truth, boxes).amax(1), strict=True):
                found.setdefault(name, []).append(bool(best >= 0.5))
    return found


def _read_nouns(model: Model, most: int | None) -> Bundle:
    words = re.split(r",|\n", nouns.TEXT.read_text("utf-8").strip())[:most]
    vectors = torch.stack([model.read(word) for word in progress(words, "Reading nouns")])
    return Bundle({"model": model.identity}, {"vectors": vectors.half()})


def _fit_code(model: Model, data: Dataset) -> Bundle:
    """Fit a code to the regions that the shipped proposer finds."""
    describer = Describer(model, "normal")
    vectors = []
    photos = data.images[:: max(1, len(data) // _CODED_PHOTOS)]
    for batch in progress(list(chunks(photos, 8)), "Describing"):
        images = torch.stack([load_image(image, describer.fit_size).pixels for image in batch])
        vectors.append(describer(images.to(model.device)).regions.vectors.flatten(0, 1))
    return RegionCode.fit(torch.cat(vectors), nouns.load_nouns(model.device).centred)


def run(study: Study) -> None:
    """Train on VOC trainval with a teacher's boxes, and on four fifths of the COCO photos."""
    model = Model.find("siglip2", study.device)
    coco = study.coco("dev")
    voc = study.split("trainval")
    labelled = [entry for number, entry in enumerate(coco.entries) if number % _HELD_OUT]
    completed = voc.entries
    if not study.quick:
        completed = [with_teachers_boxes(e, study.device) for e in progress(completed, "Teaching")]
    sets = [draw_views(labelled, whole=2, cropped=6), draw_views(completed, whole=1, cropped=1)]
    if study.quick:
        sets = [views[:8] for views in sets]
    store = TokenStore(model)
    store.fill([view for views in sets for view in views])
    proposer = _train(sets, store, 2 if study.quick else _STEPS, study.device)
    proposer.bundle().save(study.out / WEIGHTS.name, "proposer")

    held_out = coco[::_HELD_OUT]
    recalls = _recalls(proposer, held_out, store)
    means = {name: sum(flags) / len(flags) for name, flags in recalls.items()}
    untaught = [means[name] for name in UNTAUGHT & means.keys()]
    rows = [
        ("all boxes", percent(flag for flags in recalls.values() for flag in flags)),
        ("mean of the classes", percent(means.values())),
        ("mean of the untaught classes", percent(untaught) if untaught else None),
    ]
    note = f"On {len(held_out)} held-out COCO photos, at an IoU of 0.5."
    study.table("proposer", "Recall of 32 proposals", ["", "per cent"], rows, note)
    _read_nouns(model, 4 if study.quick else None).save(
        study.out / nouns.VECTORS.name, "set of nouns"
    )
    _fit_code(model, voc).save(study.out / CODE.name, "region code")
