"""What a Lightning `Trainer` can do with a `DetectorModule`, beside plain fitting."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import brgpu
from brgpu.detection.training.neural import learner
from brgpu.images import load
from tests.detection.samples import as_columns

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(**{"accelerator": "cpu", "enable_model_summary": False} | quiet | options)


@pytest.fixture
def small(tiny_dinov2):
    options = {"model": tiny_dinov2, "resolution": 112, "batch": 2, "from_scratch": True}
    return options | {"max_calls": 100, "threshold": 0.01}


@pytest.mark.parametrize("ranker", ["neural", "anchor"])
def test_a_checkpoint_validates_tests_and_predicts(
    ranker, scenes, unseen, detector, small, tmp_path, device
):
    options = small | {"steps": 20} if ranker == "neural" else {"vocabulary": detector.features}
    path = tmp_path / "last.ckpt"
    fitting = trainer(max_epochs=1, accelerator=device.type, devices=1)
    data = brgpu.DetectorDataModule(scenes[:10], val=unseen[:4], test=unseen[4:8])
    fitting.fit(trained := brgpu.DetectorModule(**options), datamodule=data)
    fitting.save_checkpoint(path)
    saved = brgpu.Detector.load(path, device=device)
    val_map = [{"val_map": pytest.approx(saved.evaluate(unseen[:4]).map)}]
    test_map = [{"test_map": pytest.approx(saved.evaluate(unseen[4:8]).map)}]
    expected = saved.detect(unseen.images[4:8])
    assert val_map != [{"val_map": 0}] and any(expected)
    assert fitting.test(trained, datamodule=data) == test_map

    module = brgpu.DetectorModule.load_from_checkpoint(path, weights_only=True)
    fresh = trainer(accelerator=device.type, devices=1)
    assert fresh.validate(module, datamodule=data) == val_map
    assert fresh.predict(module, datamodule=data) == [expected]
    with_trained_on = brgpu.Dataset.from_entries(scenes.entries[:2] + unseen.entries[4:8])
    alone = brgpu.DetectorDataModule(test=with_trained_on)
    assert fresh.test(brgpu.DetectorModule(**options), alone, ckpt_path=path) == test_map
    loader = DataLoader(unseen[4:8], 3, collate_fn=as_columns)
    assert fresh.test(module, loader) == test_map
    batches = fresh.predict(module, loader)
    assert [len(batch) for batch in batches] == [3, 1]
    assert batches[1][0].labels == saved.detect(unseen[7][0])[0].labels
    assert module.detector.detect(unseen.images[4:8]) == expected


class Gradients(pl.Callback):
    """Records each batch's loss, and the norm of the gradients that each step took."""

    def __init__(self):
        self.losses = []
        self.norms = {}

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(float(outputs["loss"]))
        gradients = [parameter.grad for parameter in module.parameters()]
        self.norms[trainer.global_step] = float(torch.nn.utils.get_total_norm(gradients))


def test_gradients_are_clipped_and_accumulated(scenes, small):
    def fit(**options):
        fitting = trainer(max_epochs=2, callbacks=[seen := Gradients()], **options)
        module = brgpu.DetectorModule(steps=4, **small)
        fitting.fit(module, datamodule=brgpu.DetectorDataModule(scenes[:6]))
        assert fitting.global_step == 4
        return seen

    assert min(fit().norms.values()) > 0.1
    assert list(fit(gradient_clip_val=0.01).norms.values()) == pytest.approx([0.01] * 4, rel=1e-3)
    assert len(set(fit(accumulate_grad_batches=3).losses)) == 12


def test_what_cannot_work_is_refused_in_one_line(scenes, detector):
    module = brgpu.DetectorModule(vocabulary=detector.features)
    data = brgpu.DetectorDataModule(scenes[:4])
    calls = {
        "without gradients; leave": lambda: trainer(gradient_clip_val=1).fit(module, data),
        "without gradients": lambda: trainer(accumulate_grad_batches=2).fit(module, data),
        "precision unset": lambda: trainer(precision="64-true").fit(module, data),
        r"DetectorDataModule\(loader": lambda: trainer().fit(module, DataLoader(scenes)),
        "nothing to train on": lambda: trainer().fit(module, brgpu.DetectorDataModule()),
        "val=": lambda: trainer().validate(module, data),
        "test=": lambda: trainer().test(module, data),
        "predict=": lambda: trainer().predict(module, data),
        "not been trained": lambda: trainer().test(module, brgpu.DetectorDataModule(test=scenes)),
    }
    constructor = DataLoader.__init__
    for message, call in calls.items():
        with pytest.raises(brgpu.BrgpuError, match=message):
            call()
    assert DataLoader.__init__ is constructor


def test_an_svm_stops_after_its_rounds(scenes, detector):
    fitting = trainer()
    module = brgpu.DetectorModule(vocabulary=detector.features, rounds=1)
    fitting.fit(module, brgpu.DetectorDataModule(scenes[:4]))
    assert fitting.global_step == 2
    further = trainer(max_epochs=2)
    further.fit(module, brgpu.DetectorDataModule(scenes[:4]))
    assert further.global_step == 2


def test_val_calibrates_in_any_spelling_and_resuming_keeps_that(scenes, unseen, small, tmp_path):
    def fit(val, resume=None):
        fitting = trainer(max_epochs=1, limit_val_batches=0)
        module = brgpu.DetectorModule(steps=20, **small)
        fitting.fit(module, brgpu.DetectorDataModule(scenes[:6], val=val), ckpt_path=resume)
        fitting.save_checkpoint(tmp_path / "last.ckpt")
        return module.detector.ranking.calibration.tolist()

    labels = [[name.title() for name in names] for names in unseen.labels]
    expected = fit(unseen)
    assert fit(brgpu.Dataset(unseen.images, unseen.boxes, labels)) == expected != [1, 0]
    assert fit(unseen, tmp_path / "last.ckpt") == expected


def test_the_starter_and_each_background_photo_are_read_once(scenes, unseen, small, monkeypatch):
    read = []
    decode = load.photo_of
    monkeypatch.setattr(load, "photo_of", lambda *args: read.append(args[1]) or decode(*args))
    starter = learner.Bundle({"network": {}}, {"tokens": torch.randint(-60, 60, (200, 128))})
    monkeypatch.setattr(learner, "load_starter", lambda model: read.append("starter") or starter)
    options = small | {"from_scratch": False, "resolution": 140, "steps": 1, "device": "cpu"}
    brgpu.Detector.train(scenes[:2], background=unseen.images[10:13], **options)
    assert [read.count(name) for name in ["starter", *unseen.images[10:13]]] == [1] * 4


def test_predict_takes_items_that_are_not_batched(scenes, unseen, small):
    module = brgpu.DetectorModule(steps=1, **small)
    trainer(max_epochs=1).fit(module, brgpu.DetectorDataModule(scenes[:2]))
    expected = [[module.detector.detect(image)[0]] for image, _ in unseen[:2]]
    named = [(unseen[row][0], unseen.images[row]) for row in range(2)]
    for loader in (unseen[:2], DataLoader(unseen[:2], None), DataLoader(named, None)):
        assert trainer().predict(module, loader) == expected


@pytest.mark.parametrize("per_step", [1, 2])
def test_resuming_in_the_middle_of_an_epoch_repeats_no_step(per_step, scenes, small, tmp_path):
    def fit(resume=None, **options):
        fitting = trainer(max_epochs=2, accumulate_grad_batches=per_step, **options)
        module = brgpu.DetectorModule(steps=6, **small)
        fitting.fit(module, brgpu.DetectorDataModule(scenes[:3]), ckpt_path=resume)
        assert fitting.global_step == 6
        return module.detector.bundle().fingerprint()

    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(callbacks=[saver], enable_checkpointing=True)
    assert [fit(tmp_path / f"step={step}.ckpt") for step in (2, 3, 4)] == [whole] * 3


def test_resuming_a_calibrated_run_keeps_the_users_stop(scenes, small, tmp_path):
    data = brgpu.DetectorDataModule(scenes[:2])
    fitting = trainer(max_epochs=1)
    fitting.fit(module := brgpu.DetectorModule(steps=2, stop=0.02, **small), data)
    module.detector.ranking.calibration = torch.tensor([2.0, 1.0])
    fitting.save_checkpoint(path := tmp_path / "last.ckpt")
    resumed = brgpu.DetectorModule(steps=2, stop=0.02, **small)
    trainer(max_epochs=2).fit(resumed, data, ckpt_path=path)
    assert resumed.detector.settings.stop == 0.02
