import csv

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger

import brgpu
from tests.helpers import python, write_voc

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")

DDP = """
import sys
import pytorch_lightning as pl
import brgpu
from brgpu.detection.training.svm import rounds

rounds.images_per_batch = lambda words: 22  # three batches, for two ranks
folder, ranks = sys.argv[1], int(sys.argv[2])
module = brgpu.DetectorModule(vocabulary=brgpu.Detector.load(f"{folder}/first").features)
data = brgpu.DetectorDataModule(folder, split="train", val=folder, val_split="val")
trainer = pl.Trainer(
    accelerator="cpu", devices=ranks, strategy="ddp", max_epochs=2,
    default_root_dir=folder, logger=False,
)
trainer.fit(module, datamodule=data)
module.detector.save(f"{folder}/{ranks}-{trainer.global_rank}")
score = float(trainer.callback_metrics["val_map"])
sys.stdout.write(f"val_map {score}\\n")  # in one piece, since both ranks write
"""


def same(a, b):
    torch.testing.assert_close(a.bundle().tensors, b.bundle().tensors)


def test_logging_checkpoints_and_resuming(scenes, unseen, detector, tmp_path):
    def fit(epochs, name, resume=None):
        module = brgpu.DetectorModule(vocabulary=detector.features)
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            logger=CSVLogger(tmp_path, name),
            log_every_n_steps=1,
            enable_progress_bar=False,
        )
        trainer.fit(
            module,
            datamodule=brgpu.DetectorDataModule(scenes, classes=["cup"], val=unseen),
            ckpt_path=resume,
            weights_only=True,
        )
        return module.detector, trainer.checkpoint_callback.best_model_path

    whole, last = fit(3, "whole")
    with open(tmp_path / "whole/version_0/metrics.csv") as file:
        logged = [float(row["val_map"]) for row in csv.DictReader(file) if row["val_map"]]
    assert len(logged) == 3
    assert logged[-1] == pytest.approx(whole.evaluate(unseen).map)
    same(fit(3, "resumed", fit(2, "broken off")[1])[0], whole)
    same(
        brgpu.DetectorModule.load_from_checkpoint(
            last, weights_only=True, map_location="cpu"
        ).detector,
        whole,
    )


def test_two_processes_learn_what_one_does(scenes, unseen, detector, tmp_path, monkeypatch):
    folder = write_voc(tmp_path / "voc", train=scenes, val=unseen.subset(range(7)))
    detector.save(folder / "first")
    (tmp_path / "train.py").write_text(DDP)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # sums in the same order
    monkeypatch.setenv("PYTHONPATH", ".")
    scores = [
        line.split()[-1]
        for ranks in (1, 2)
        for line in python(tmp_path / "train.py", folder, ranks).splitlines()
        if "val_map " in line
    ]
    assert len(scores) == 3
    assert len(set(scores)) == 1
    for name in ("2-0", "2-1"):
        same(*(brgpu.Detector.load(folder / n, device="cpu") for n in (name, "1-0")))


def test_a_trainers_limit_on_batches_still_trains(scenes, detector, monkeypatch):
    monkeypatch.setattr("brgpu.detection.training.svm.rounds.images_per_batch", lambda words: 8)
    module = brgpu.DetectorModule(vocabulary=detector.features)
    pl.Trainer(accelerator="cpu", fast_dev_run=True).fit(
        module, datamodule=brgpu.DetectorDataModule(scenes)
    )
    assert module.detector.ranking.states
