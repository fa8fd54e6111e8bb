"""``fit`` on an ensemble continues from copies of its members."""

from functools import partial

import pytest
import torch
from oracle import assert_same_state, make_mlp
from torch import nn

from repulsive import Anchored, Bootstrap, NearData, RandomizedPrior, Repulsive, fit, mlp

SGD_OPTIONS = {"optimizer": torch.optim.SGD, "lr": 0.01, "dtype": torch.float64}


@pytest.mark.parametrize(
    "method", [None, Anchored(1), Anchored(1, 0.5), RandomizedPrior(), Bootstrap()]
)
def test_two_fits_equal_one_longer_fit(rows, explicit_path, method):
    options = SGD_OPTIONS | explicit_path.options
    start = fit(make_mlp, *rows, method, members=3, steps=5, **options)
    further = fit(start, *rows, method, steps=5, **options)
    explicit_path.assert_taken(further)
    assert_same_state(further, fit(make_mlp, *rows, method, members=3, steps=10, **options))


def test_initial_ensemble_is_not_modified(rows, explicit_path, train):
    start, expected = (fit(make_mlp, *rows, members=2, steps=2) for _ in range(2))
    further = train(start, *rows, steps=5, **explicit_path.options)
    assert not torch.equal(further(rows[0]), start(rows[0]))
    assert_same_state(start, expected, 0)


def test_other_member_count_raises(rows):
    with pytest.raises(ValueError, match="the ensemble has 2 members, but members=3"):
        fit(fit(make_mlp, *rows, members=2, steps=1), *rows, members=3)


@pytest.mark.filterwarnings("ignore::repulsive.IdleWarning")
def test_further_training_draws_new_batches_and_points():
    def error(outputs, y):
        targets.extend(y.flatten().tolist())
        return (outputs - y).square().mean(-1)

    def reference(points):
        last_points.append(points[-1].item())
        return 0 * points

    x, ensemble, targets, last_points = torch.arange(200.0) / 200, lambda: mlp(1, 1), [], []
    for _ in range(10):
        method = Repulsive(reference, NearData(1), redraw=True)
        ensemble = fit(ensemble, x, x, method, members=1, steps=2, batch_size=8, error=error)
    assert len(set(targets)) > 90
    assert len(set(last_points[1::2])) == 10


class CachingNetwork(nn.Module):
    """It has a cached activation, a gradient mask and a frozen BatchNorm."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(2, 3), nn.Linear(3, 1)
        self.norm = nn.BatchNorm1d(3).eval()
        self.first.weight.register_hook(lambda gradient: gradient * torch.tensor([1, 0]))

    def forward(self, x):
        self.hidden = self.norm(self.first(x))
        return self.last(self.hidden)


def test_copies_keep_gradient_hooks_and_eval_layers(rows):
    options = {"members": 2} | SGD_OPTIONS
    start = fit(CachingNetwork, *rows, steps=4, **options)
    further = fit(start, *rows, steps=4, **options)
    assert_same_state(further, fit(CachingNetwork, *rows, steps=8, **options))
    assert_same_state(start, fit(CachingNetwork, *rows, steps=4, **options))


class DelegatingNetwork(nn.Module):
    def __init__(self, create_head):
        super().__init__()
        self.last, self.head = nn.Linear(2, 1), create_head(self)

    def apply_last(self, x):
        return self.last(x)

    def forward(self, x):
        return self.head(x)


@pytest.mark.parametrize(
    "create_head",
    [
        lambda network: lambda x: network.last(x),
        lambda network: partial(lambda x: network.last(x)),
        lambda network: lambda x, owner=network: owner.last(x),
    ],
    ids=["closure", "partial_of_closure", "default_argument"],
)
def test_closure_over_module_raises_with_attribute_name(rows, train, create_head):
    start = fit(partial(DelegatingNetwork, create_head), *rows, members=2, steps=1)
    with pytest.raises(ValueError, match=r"DelegatingNetwork\.head.* is a closure over the module"):
        train(start, *rows, steps=1)


def test_bound_method_attribute_is_rebound_to_copy(rows):
    make, options = partial(DelegatingNetwork, lambda network: network.apply_last), SGD_OPTIONS
    further = fit(fit(make, *rows, members=2, steps=4, **options), *rows, steps=4, **options)
    assert_same_state(further, fit(make, *rows, members=2, steps=8, **options))
