"""Training on an accelerator, against the CPU. Skipped where there is none."""

from functools import partial

import pytest
import torch
from torch import nn

from repulsive import Bootstrap, Ensemble, NearData, Repulsive, Trainer, fit, mlp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
X = torch.randn(24, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = X[:, :1].sin()
REPULSION = Repulsive(lambda points: points[:, :1], NearData(1), bandwidth=1, redraw=True)
OPTIONS = {"members": 9, "dtype": torch.float64}


def make(dropout=0.0):
    return nn.Sequential(nn.BatchNorm1d(2), mlp(2, 1, (8,), dropout=dropout))


@pytest.mark.parametrize(("vectorize", "path"), [(True, "batched"), (False, "plain")])
@pytest.mark.parametrize("batch_size", [5, 8])
def test_fit_matches_cpu(vectorize, path, batch_size):
    train = partial(fit, make, X, Y, [Bootstrap(), REPULSION], steps=9, **OPTIONS)
    actual = train(device="cuda", vectorize=vectorize, batch_size=batch_size)
    assert actual.training_path.name == path
    expected = train(batch_size=batch_size)
    for rows in X, X[:2]:
        torch.testing.assert_close(actual(rows).cpu(), expected(rows))


@pytest.mark.parametrize("vectorize", [True, False])
def test_seed_determines_dropout_and_preserves_global_generator(vectorize):
    train = partial(fit, partial(make, 0.3), X, Y, steps=20, vectorize=vectorize, **OPTIONS)
    state = torch.cuda.get_rng_state()
    assert train(device="cuda")(X).equal(train(device="cuda")(X))
    assert torch.cuda.get_rng_state().equal(state)


def test_trainer_resumes_exactly():
    first, second = (
        Trainer(partial(make, 0.3), REPULSION, device="cuda", **OPTIONS) for _ in range(2)
    )
    for _ in range(5):
        first.step(X, Y)
    second.load_state_dict(first.state_dict())
    for _ in range(5):
        assert first.step(X, Y).equal(second.step(X, Y))


def test_file_with_backbone_loads_on_cpu(tmp_path):
    backbone = nn.Linear(2, 2).double()
    ensemble = fit(make, X, Y, REPULSION, steps=3, backbone=backbone, device="cuda", **OPTIONS)
    ensemble.save(tmp_path / "ensemble")
    loaded = Ensemble.load(tmp_path / "ensemble", make, backbone=backbone)
    assert backbone.weight.is_cpu
    torch.testing.assert_close(loaded(X), ensemble(X).cpu())
