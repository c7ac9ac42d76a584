"""brgpu inside other people's programs, and on machines that lack something."""

import errno
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch

import brgpu
from brgpu.retrieval.search import faiss_scan
from brgpu.storage.atomic import copy_file
from tests.helpers import ROOT, python

FORKED = """
import multiprocessing, sys, torch, brgpu
from importlib.util import find_spec
from benchmarks.inputs import embeddings
from torch.utils.data import DataLoader

folder, photo = sys.argv[1:]
torch.set_num_threads(2)
x = torch.cat(list(embeddings(45_000, 384)))
vectors = brgpu.Index.from_vectors(x, f"{folder}/vectors", device="cpu")
assert vectors.info()["cascade"]
photos = brgpu.Index.build(photo, f"{folder}/photos", encoder=f"{folder}/encoder", device="cpu")
detector = brgpu.Detector.load(f"{folder}/model", device="cpu")

def work(_):
    opened = brgpu.Index.open(f"{folder}/vectors", device="cpu")
    ids = [[hit.id for hit in index.search(x[7], 5)] for index in (vectors, opened)]
    return ids, detector.detect(photo)[0].labels, photos.vectors(torch.ones(3, 90, 90).triu())

expected = work(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    results = [pool.apply_async(work, [0]).get(400)]
results += DataLoader([0], None, collate_fn=work, num_workers=1, multiprocessing_context="fork")
for result in [*results, work(0)]:
    assert result[:2] == expected[:2]
    torch.testing.assert_close(result[2], expected[2], atol=0.01, rtol=0)
assert torch.get_num_threads() == 2 and ("faiss" in sys.modules or not find_spec("faiss"))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_search_detect_and_encode(detector, encoder, unseen, tmp_path):
    detector.save(tmp_path / "model")
    encoder.save(tmp_path / "encoder")
    threads = {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2"}
    python("-c", FORKED, tmp_path, unseen.images[0], env=os.environ | threads)


STATE = """
import logging, os, random, signal, sys, warnings
import numba, numpy as np, torch, brgpu

def state():
    return {
        "torch's generator": hash(tuple(torch.get_rng_state().tolist())),
        "Python's": hash(random.getstate()),
        "NumPy's": hash(str(np.random.get_state())),
        "threads": (torch.get_num_threads(), numba.get_num_threads()),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "signals": [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "torch": (
            torch.is_grad_enabled(), torch.backends.cudnn.benchmark,
            torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision(),
        ),
    }

def reseeded(seed):
    raise AssertionError("CUDA's generators were reseeded")

torch.cuda.manual_seed = torch.cuda.manual_seed_all = reseeded
folder, model, photo = sys.argv[1:]
numba.get_num_threads()
torch.set_num_threads(1)
torch.set_grad_enabled(False)
before = state()
neural = {"model": model, "resolution": 112, "steps": 2, "batch": 2, "from_scratch": True}
for options in (neural, {"words": 8, "rounds": 1}):
    detector = brgpu.Detector.train(folder, **options)
    detector.save(f"{folder}/model")
    brgpu.Detector.load(f"{folder}/model").detect(photo)
    detector.evaluate(folder, include_training=True)
index = brgpu.Index.build(photo, f"{folder}/index", encoder=model)
index.search(index.learn(positives=photo, negatives=torch.ones(3, 9, 9)))
index.find_instance(photo)
after = state()
changed = {name: (before[name], after[name]) for name in before if before[name] != after[name]}
assert not changed, changed
"""


def test_no_global_state_changes(scenes, tiny_dinov2, tmp_path):
    scenes.subset(range(3)).export(tmp_path / "data")
    variables = {"PL_GLOBAL_SEED": "3", "WORLD_SIZE": "1", "NUMBA_NUM_THREADS": "2"}
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTORCH_", "TORCHINDUCTOR"))}
    python("-c", STATE, tmp_path / "data", tiny_dinov2, scenes.images[5], env=kept | variables)


def test_ctrl_c_in_training_does_not_end_the_program(scenes, detector):
    class Interrupted:
        def fit(self, *_):
            raise KeyboardInterrupt

        score = fit

    with pytest.raises(KeyboardInterrupt):
        brgpu.Detector.train(scenes, ranker=Interrupted(), vocabulary=detector.features)


HOMELESS = """
import os, torch, brgpu
from brgpu.kernels import runtime
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache

assert brgpu.__file__.startswith(os.getcwd())
assert Cache("key").get_or_make("name", lambda: Bundle({"a": 1})).settings == {"a": 1}
print(brgpu.chi2_kernel(torch.eye(2), torch.eye(2), 1.0).diagonal().tolist())
runtime._place_triton_cache()
assert not runtime.triton or os.path.isdir(runtime.triton.knobs.cache.dir)
"""


def test_it_runs_with_no_writable_home_or_package_folder(tmp_path):
    """Files stand where the folders would be made, which stops even root."""
    shutil.copytree(
        ROOT / "brgpu", tmp_path / "brgpu", ignore=shutil.ignore_patterns("__pycache__")
    )
    (tmp_path / "brgpu/kernels/__pycache__").touch()
    (tmp_path / "home").touch()
    variables = {"HOME": str(tmp_path / "home"), "PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", HOMELESS]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == ("[1.0, 1.0]", "")


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EPERM, errno.EACCES])
def test_a_mount_may_refuse_to_sync_and_to_chmod(detector, tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", failing(number))
    monkeypatch.setattr(os, "chmod", failing(number))
    detector.save(tmp_path / "model")
    assert brgpu.Detector.load(tmp_path / "model").classes == detector.classes
    brgpu.Index.from_vectors(torch.eye(4), tmp_path / "index")
    assert len(brgpu.Index.open(tmp_path / "index")) == 4
    copy_file(tmp_path / "model", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "model").read_bytes()


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_a_sync_that_fails_is_still_an_error(detector, tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", failing(number))
    with pytest.raises(OSError, match=os.strerror(number)):
        detector.save(tmp_path / "model")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_faiss_is_not_loaded_beside_another_copy_of_its_openmp(platform, monkeypatch):
    monkeypatch.delitem(sys.modules, "faiss", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert faiss_scan.make_scanner(None, torch.device("cpu")) is None
    assert "faiss" not in sys.modules


FETCH = """
from brgpu import BrgpuError
from brgpu.features.hub import fetch
try:
    fetch("some/model")
except BrgpuError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("offline", "cause"), [("0", "cannot be reached"), ("1", "HF_HUB_OFFLINE")]
)
def test_no_network_for_a_model_is_one_line(tmp_path, offline, cause):
    with socket.socket() as closed:  # bound, so that it is ours, but not listening
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        hub |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline, "PATH": os.environ["PATH"]}
        (line,) = python("-c", FETCH, env=hub).splitlines()
    assert "some/model" in line and cause in line and "HF_HOME" in line
