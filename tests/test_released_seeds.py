"""A seed gives the initial weights, minibatches and repulsive points that it gave in 0.2.0.

Everything is read from the results of ``fit``, so it holds on any training path, however often the
network and the loss are called.
"""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from repulsive import (
    Anchored,
    Bootstrap,
    FromPool,
    InBox,
    LogUniform,
    NearData,
    RandomizedPrior,
    Repulsive,
    Uniform,
    fit,
    mlp,
)

RECORDS_PATH = Path(__file__).parent / "fixtures" / "0.2.0" / "seeds.json"
X = torch.arange(20, dtype=torch.float64).mul(1.3).sin().view(10, 2)
Y = X[:, :1] * X[:, 1:]
make_mlp = partial(mlp, 2, 1, (3,))
fit_with_sgd = partial(fit, members=2, seed=7, optimizer=torch.optim.SGD, dtype=torch.float64)


def flatten_members(ensemble):
    states = (ensemble.member(index).state_dict() for index in range(len(ensemble)))
    return torch.stack([torch.cat([t.double().flatten() for t in s.values()]) for s in states])


def make_from_global_generators():
    network = make_mlp()
    nn.init.constant_(network[0].bias, random.random())
    nn.init.constant_(network[2].bias, np.random.rand())
    return network


def record_initial_weights(make, method=None, **options):
    """The loss has no gradient, so the one step changes nothing."""
    ensemble = fit_with_sgd(
        make, X, Y, method, steps=1, lr=0.1, error=lambda outputs, _: 0 * outputs[:, 0], **options
    )
    return {"weights": flatten_members(ensemble)}


def make_zero_linear():
    layer = nn.Linear(10, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def record_batches(method=None, *, row_count=10, batch_size=3, fit_count=1, **options):
    """Row ``i`` is one-hot at ``i % 10``, and the loss is minus the output.

    So step ``t`` adds ``8 ** -t`` times a row's weight in its batch to parameter ``i % 10``: in
    base 8, the parameter has one digit for each step.
    """
    x, start = torch.eye(10)[torch.arange(row_count) % 10], make_zero_linear
    for _ in range(fit_count):
        start = fit_with_sgd(
            start, x, x[:, :1], method, steps=7, batch_size=batch_size,
            lr=lambda step: 8.0**-step, error=lambda outputs, _: -outputs[:, 0], **options,
        )  # fmt: skip
    return {"weights": flatten_members(start)}


def record_repulsion(points, bandwidth, *, redraw=False, fit_count=1, **options):
    """The final weights also depend on which points each step used."""
    method = Repulsive(
        lambda x: x[:, :1], points, n_points=3, weight=1.0, bandwidth=bandwidth, redraw=redraw
    )
    start = make_mlp
    for _ in range(fit_count):
        start = fit_with_sgd(start, X, Y, method, steps=4, lr=0.1, **options)
    return {"weights": flatten_members(start)} | start.draws


def record_reference_inputs():
    def reference(points):
        inputs.extend(points.tolist())
        return points[:, :1]

    inputs = []
    method = Repulsive(reference, NearData(0.5), n_points=3, bandwidth=1.0, redraw=True)
    fit_with_sgd(make_mlp, X, Y, method, steps=4, lr=0.1)
    return np.unique(inputs, axis=0)


ROW_WEIGHTS = [0, 1, 2, 3, 0, 1, 1, 4, 1, 2]
RECORDERS = {
    "initial_plain": partial(record_initial_weights, make_mlp),
    "initial_prior": partial(record_initial_weights, make_mlp, RandomizedPrior()),
    "initial_anchored": partial(record_initial_weights, make_mlp, Anchored(prior_variance=0.5)),
    "initial_fixed_dropout": partial(
        record_initial_weights, partial(make_mlp, dropout=0.5, fixed_mask=True)
    ),
    "initial_lazy": partial(record_initial_weights, partial(nn.LazyLinear, 1)),
    "initial_global_generators": partial(
        record_initial_weights, make_from_global_generators, RandomizedPrior()
    ),
    "batches_plain": record_batches,
    "batches_bootstrap": partial(record_batches, Bootstrap()),
    "batches_weights": partial(record_batches, weights=ROW_WEIGHTS),
    "batches_bootstrap_weights": partial(record_batches, Bootstrap(), weights=ROW_WEIGHTS),
    "batches_resumed": partial(record_batches, fit_count=2),
    "batches_bootstrap_resumed": partial(record_batches, Bootstrap(), fit_count=2),
    "batches_large": partial(record_batches, row_count=10_000, batch_size=3000),
    "batches_with_replacement": partial(record_batches, row_count=140_000),
    "points_near_data": partial(record_repulsion, NearData(0.5), LogUniform(0.5, 2)),
    "points_in_box": partial(record_repulsion, InBox(-1, [1, 2]), Uniform(0.5, 2)),
    "points_from_pool": partial(record_repulsion, FromPool(2 * X, ROW_WEIGHTS), 1.0),
    "points_resumed": partial(record_repulsion, NearData(0.5), Uniform(0.5, 2), fit_count=2),
    "points_redrawn": partial(record_repulsion, NearData(0.5), Uniform(0.5, 2), redraw=True),
    "points_redrawn_resumed": partial(
        record_repulsion, InBox(-1, 1), Uniform(0.5, 2), redraw=True, fit_count=2
    ),
}


@pytest.fixture(scope="module")
def records():
    return json.loads(RECORDS_PATH.read_text())


@pytest.mark.parametrize("name", RECORDERS)
def test_seed_reproduces_released_draws(records, name, path):
    actual, expected = RECORDERS[name](**path.options), records[name]
    assert actual.keys() == expected.keys()
    # Initialisation runs in float32, whose last digit depends on the processor.
    tolerance = 1e-12 if name.startswith("batches") else 1e-6
    for key, values in expected.items():
        np.testing.assert_allclose(actual[key], values, rtol=0, atol=tolerance, err_msg=key)


def test_reference_receives_every_released_redrawn_point(records):
    actual, expected = record_reference_inputs(), np.array(records["reference_inputs"])
    distances = np.abs(expected[:, None] - actual).max(2).min(1)
    np.testing.assert_allclose(distances, 0, atol=1e-6)
