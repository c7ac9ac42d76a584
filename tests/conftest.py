import os
from pathlib import Path

import pytest
import torch

try:
    from hypothesis import settings
except ImportError:  # a bare GPU machine; the modules that need it are skipped by name
    pass
else:
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=40, database=None
    )
    settings.load_profile("seeded")

_CUDA = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=_CUDA)]
)
def device(request):
    return torch.device(request.param, 0 if request.param == "cuda" else None)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRGPU_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """Real photos. Tests that ask for it may also download pretrained weights."""
    if not os.environ.get("BRGPU_TEST_DATA"):
        pytest.skip("needs real data: set BRGPU_TEST_DATA")
    return Path(os.environ["BRGPU_TEST_DATA"])


@pytest.fixture(scope="session")
def vlfeat():
    from benchmarks import vlfeat

    if not vlfeat.available():
        pytest.skip("needs VLFeat (libvlfeat-dev)")
    return vlfeat


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    from brgpu.datasets.scenes import make_scenes

    return make_scenes(tmp_path_factory.mktemp("scenes"), 40)


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    from brgpu.datasets.scenes import make_scenes

    return make_scenes(tmp_path_factory.mktemp("unseen"), 20, seed=1)


@pytest.fixture(scope="session")
def encoder(scenes):
    """The cheapest one."""
    from brgpu.encoding.registry import make_encoder

    return make_encoder("bow300", scenes.images[:8], torch.device("cpu"))


@pytest.fixture(scope="session")
def detector(scenes):
    import brgpu

    return brgpu.Detector.train(scenes, words=48, rounds=2, device="cpu")


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """A folder with random weights, for what does not depend on good features."""
    from tests.helpers import save_network

    return str(save_network(tmp_path_factory.mktemp("dinov2"), "Dinov2", layerscale_value=0.1)[0])
