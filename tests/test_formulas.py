"""The loss and the samplers, against independent implementations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel

from repulsive import FromPool, InBox, LogUniform, NearData, Repulsive, Uniform, fit, mlp
from repulsive import similarity_loss as similarity
from repulsive.engine.batches import iterate_shuffled_rows


@given(st.integers(1, 5), st.integers(1, 3), st.floats(0.1, 10), st.integers(0, 99))
def test_similarity_is_the_mean_rbf_kernel(points, outputs, sigma, seed):
    f, g = np.random.default_rng(seed).normal(size=(2, 4, points, outputs))
    expected = [rbf_kernel(a, g[0], gamma=0.5 / sigma**2).diagonal().mean() for a in f]
    actual = similarity(torch.tensor(f), torch.tensor(g[0]), torch.full((4,), sigma).double())
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_similarity_sends_no_gradient_to_the_reference():
    f, g = torch.ones(3, 1, requires_grad=True), torch.zeros(3, 1, requires_grad=True)
    similarity(f, g, 1.0).backward()
    assert g.grad is None
    assert (f.grad < 0).all()


@pytest.mark.parametrize(
    ("shape", "sigma", "message"),
    [
        ((3,), 1, "same"),
        ((4, 1), 1, "same"),
        ((3, 1), 0, "bandwidth"),
        ((3, 1), np.nan, "bandwidth"),
    ],
)
def test_similarity_rejects_broadcasts_and_invalid_bandwidths(shape, sigma, message):
    with pytest.raises(ValueError, match=message):
        similarity(torch.zeros(3, 1), torch.zeros(shape), sigma)


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [(LogUniform(0.01, 2), stats.loguniform(0.01, 2)), (Uniform(1, 3), stats.uniform(1, 2))],
)
def test_bandwidths_follow_their_distributions(distribution, reference):
    rng = np.random.default_rng(0)
    assert stats.kstest([distribution.draw(rng) for _ in range(2000)], reference.cdf).pvalue > 0.01


def draw_points(source, **options):
    method = Repulsive(torch.zeros_like, source, n_points=3000)
    ensemble = fit(
        lambda: mlp(1, 1, ()), [5.0, 90.0], [0, 0], method, members=1, steps=1, **options
    )
    return ensemble.draws["points"].flatten().numpy()


@pytest.mark.filterwarnings("ignore::repulsive.IdleWarning")
def test_points_follow_their_distributions():
    near = draw_points(NearData(0.3), weights=[1, 0])
    assert stats.kstest(near, stats.norm(5, 0.3).cdf).pvalue > 0.01
    assert stats.kstest(draw_points(InBox(-1, 3)), stats.uniform(-1, 4).cdf).pvalue > 0.01
    counts = np.bincount(draw_points(FromPool([0, 1, 2], [1, 0, 3])).astype(int))
    assert counts / 3000 == pytest.approx([0.25, 0, 0.75], abs=0.03)


@given(st.lists(st.booleans(), min_size=1, max_size=9).filter(any), st.integers(1, 20))
def test_every_epoch_contains_each_weighted_row_once(mask, count):
    stream = iterate_shuffled_rows(torch.tensor(mask), count, np.random.default_rng(0))
    epochs = torch.cat([next(stream) for _ in range(sum(mask))]).view(count, -1)
    assert (epochs.sort().values == torch.tensor(mask).nonzero().T).all()


@pytest.mark.parametrize("unused", [0, 100_000])
def test_large_datasets_are_sampled_uniformly(unused):
    weights = (torch.arange(400_000) >= unused).float()
    rows = next(iterate_shuffled_rows(weights, 2000, np.random.default_rng(0))).numpy()
    assert rows.min() >= unused
    assert stats.kstest(rows, stats.uniform(unused, 400_000 - unused).cdf).pvalue > 0.01
