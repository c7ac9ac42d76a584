"""Kill indexing at random moments: python -m tests.retrieval.kills FOLDER ENCODER WORK COUNT.

Each trial is a fork of this process, so that it starts at once, with its kernels loaded.
"""

import os
import random
import resource
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

os.environ |= {"NUMBA_THREADING_LAYER": "workqueue", "OMP_NUM_THREADS": "1"}  # safe to fork

import torch

import brgpu
from brgpu.retrieval.ingest import codes, update
from brgpu.retrieval.store import folder as store
from brgpu.retrieval.store import shards

update.COMMIT_EVERY, shards.SHARD_BYTES = 0.005, 20_000
codes.CASCADE_ITEMS = codes.CASCADE_BYTES = 20
folder, encoder, work, count = *map(Path, sys.argv[1:4]), int(sys.argv[4])
query = torch.linspace(-1, 1, 300)


def build(out):
    return brgpu.Index.build(folder, out, encoder=encoder, prune=True, device="cpu")


def state(index):
    index.info()  # checks every byte
    return [(hit.id, hit.path, hit.time, hit.score) for hit in index.search(query, 999)]


def start(out, pruning):
    shutil.rmtree(out, ignore_errors=True)
    if pruning:
        shutil.copytree(work / "before", out)


# Half the trials begin with an index that holds a file which has gone since.
shutil.copy(min(folder.glob("*.jpg")), gone := folder / "0.jpg")
brgpu.Index.build([gone, max(folder.glob("*.jpg"))], work / "before", encoder=encoder, device="cpu")
gone.unlink()
expected, rng, endings, out = [], random.Random(0), Counter(), work / "index"
for pruning in (False, True):
    start(out, pruning)
    began = time.perf_counter()
    expected.append(state(build(out)))
    seconds = time.perf_counter() - began
while endings["killed"] < count:
    pruning, full = rng.random() < 0.5, rng.random() < 0.2
    start(out, pruning)
    delay, room = rng.uniform(0, seconds), rng.randrange(80_000)
    if not (child := os.fork()):
        signal.alarm(60)  # a hang fails the test
        if full:  # no file may grow past this size, as on a full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            build(out)
        except (brgpu.BrgpuError, OSError):
            os._exit(2 if full else 1)
        os._exit(0)
    if not full:
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    endings[{-signal.SIGKILL: "killed", 0: "finished", 2: "disk full"}[code]] += 1
    if store.exists(out):
        scores = {(path, time): score for _, path, time, score in expected[pruning]}
        left = [row for row in state(brgpu.Index.open(out, device="cpu")) if row[1] != str(gone)]
        assert all(scores[path, time] == score for _, path, time, score in left)
        endings["left some items"] += 0 < len(left) < len(scores)
    assert state(build(out)) == expected[pruning]
print(dict(endings))
