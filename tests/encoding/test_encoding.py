import numpy as np
import pytest
import torch

import brgpu
from brgpu.encoding.kmeans import kmeans
from brgpu.encoding.mixture import Mixture
from brgpu.encoding.pca import PCA
from brgpu.encoding.pq import ProductQuantiser
from brgpu.encoding.registry import make_encoder
from brgpu.images.load import load_image
from brgpu.kernels.nearest_word import nearest_word
from brgpu.kernels.pq_scan import pq_scan


@pytest.fixture(scope="module")
def descriptors(scenes):
    grids = brgpu.DenseSIFT([4], root=True).grids(
        load_image(scenes.images[2]).pixels[None], int8=True
    )
    return next(grids).flatten(0, 2)


@pytest.fixture(scope="module")
def encoders(scenes):
    return {
        name: make_encoder(name, scenes.images[:4], torch.device("cpu"))
        for name in ("bow", "bow300", "fisher", "picodes")
    }


@pytest.mark.parametrize("depth", [4, 20])
def test_kmeans_is_as_good_as_scikit_learn(device, depth):
    cluster = pytest.importorskip("sklearn.cluster")
    x = torch.randn(600, 2, depth)
    centroids = kmeans(x.to(device), 12).cpu()
    for problem in range(2):
        ours = torch.cdist(x[:, problem], centroids[problem]).amin(1).square().sum()
        assert ours < 1.06 * cluster.KMeans(12, random_state=0).fit(x[:, problem]).inertia_


@pytest.mark.parametrize("shape", [(200, 30), (30, 200)])
def test_pca_matches_the_svd(device, shape):
    x = torch.randn(shape) * torch.linspace(3, 0.1, shape[1]) + 5
    _, values, axes = np.linalg.svd((x - x.mean(0)).double().numpy())
    pca = PCA.fit(x.to(device), 5, max_bytes=4000)
    np.testing.assert_allclose(pca.variances.cpu(), values[:5] ** 2 / len(x), rtol=1e-3)
    np.testing.assert_allclose(abs(pca.axes.cpu().numpy() @ axes[:5].T), np.eye(5), atol=2e-3)


def test_pq_matches_faiss():
    faiss = pytest.importorskip("faiss")
    x, weights = torch.randn(900, 40), torch.randn(40)
    ours = ProductQuantiser.fit(x, 4, max_bytes=30_000)
    theirs = faiss.IndexPQ(40, 10, 8, faiss.METRIC_INNER_PRODUCT)
    faiss.copy_array_to_vector(ours.centroids.numpy().ravel(), theirs.pq.centroids)
    theirs.is_trained = True
    theirs.add(x.numpy())
    assert np.array_equal(ours.encode(x), theirs.sa_encode(x.numpy()))
    scores, rows = theirs.search(weights[None].numpy(), 20)
    np.testing.assert_allclose(
        pq_scan(ours.encode(x), ours.tables(weights))[rows[0]], scores[0], atol=1e-4
    )
    assert (ours.decode(ours.encode(x)) - x).square().mean() < 0.1


def test_the_mixture_fits_as_well_as_scikit_learn(descriptors, device):
    mixture = pytest.importorskip("sklearn.mixture")
    x = descriptors[::5]
    ours = Mixture(**{k: v.cpu() for k, v in vars(Mixture.fit(x.to(device), 8, 16)).items()})
    z = x.float() @ ours.basis.float().T * ours.scale + ours.shift
    densities = (
        torch.distributions.Normal(ours.means, ours.variances.sqrt()).log_prob(z[:, None]).sum(2)
    )
    theirs = mixture.GaussianMixture(8, covariance_type="diag", reg_covar=0.01, random_state=0).fit(
        z.double()
    )
    assert (densities + ours.priors.log()).logsumexp(1).mean() > theirs.score(z.double()) - 0.5


def test_fisher_vectors_match_vlfeat(descriptors, vlfeat):
    model = Mixture.fit(descriptors, 32, 80, iterations=5)
    x = descriptors[1000:4000]
    z = x.float() @ model.basis.float().T * model.scale + model.shift
    theirs = vlfeat.fisher(z, model.means, model.variances, model.priors)
    assert np.linalg.norm(model.fisher(model.sums(x)[0]).numpy() - theirs) < 1e-3 * np.linalg.norm(
        theirs
    )


def test_bow_is_the_hellinger_map_of_eight_histograms(encoders, scenes):
    image, encoder = load_image(scenes.images[0]).pixels[None], encoders["bow"]
    sift = brgpu.DenseSIFT(root=True)
    flat = torch.cat([grid.flatten(0, 2) for grid in sift.grids(image, int8=True)])
    words = nearest_word(
        flat, *(encoder.bundle.tensors[name] for name in ("words", "centres", "lists"))
    )
    assert (words == nearest_word(flat, encoder.bundle.tensors["words"])).float().mean() > 0.95
    x, y = ((sift(image)[1][:, :2] + 0.5) / torch.tensor([400, 300])).T
    regions = [y >= 0, y < 1 / 3, (y >= 1 / 3) & (y < 2 / 3), y >= 2 / 3]
    regions += [
        ((y >= 0.5) == low) & ((x >= 0.5) == right)
        for low in (False, True)
        for right in (False, True)
    ]
    expected = torch.cat(
        [(words[r].bincount(minlength=4000) / r.sum() / 8).sqrt() for r in regions]
    )
    torch.testing.assert_close(encoder.encode(image)[0], expected)


@pytest.mark.parametrize(
    ("name", "dim"), [("bow", 32_000), ("bow300", 300), ("fisher", 327_680), ("picodes", 2048)]
)
def test_saved_encoders_give_the_same_unit_vectors(encoders, scenes, tmp_path, device, name, dim):
    encoders[name].save(tmp_path / "e")
    loaded = make_encoder(tmp_path / "e", [], device)
    assert loaded.identity == encoders[name].identity
    for source in (scenes.images[9], torch.zeros(3, 1, 1), torch.rand(3, 2, 900)):
        image = load_image(source, loaded.fit_size).pixels[None]
        vector = loaded.encode(image.to(device))[0].cpu()
        assert vector.shape == (dim,)
        assert vector.norm() == pytest.approx(1, abs=1e-3)
        assert vector @ encoders[name].encode(image)[0] > (0.999 if device.type == "cpu" else 0.9)
