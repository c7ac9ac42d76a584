import pytest

import brgpu


@pytest.fixture(scope="session")
def labelled(data):
    """Real photos: five each with a dog, a cat, a bus and a bottle."""
    voc = brgpu.Dataset.open(data / "voc-mini", "val")
    rows = [
        [row for row, names in enumerate(voc.labels) if name in names][:5]
        for name in ("dog", "cat", "bus", "bottle")
    ]
    return voc.subset(dict.fromkeys(row for some in rows for row in some))


@pytest.fixture(scope="session")
def index(labelled, tmp_path_factory):
    return brgpu.Index.build(labelled.images, tmp_path_factory.mktemp("regions"), device="cpu")
