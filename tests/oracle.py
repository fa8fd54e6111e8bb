"""The plain loop that defines the result of training, and the paths that must reproduce it."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from repulsive import Anchored, Bootstrap, NearData, RandomizedPrior, Repulsive, Trainer, fit, mlp


@dataclass(frozen=True)
class PathCase:
    """Training options, and the paths that they select for allow-listed and for custom code."""

    options: dict[str, Any]
    builtin_name: str
    custom_name: str

    def assert_taken(self, ensemble, *, custom=False):
        expected = self.custom_name if custom else self.builtin_name
        assert ensemble.training_path.name == expected, ensemble.training_path


PATHS = {
    "default": PathCase({}, "replayed", "batched"),
    "replay": PathCase({"replay": True}, "replayed", "replayed"),
    "no_replay": PathCase({"replay": False}, "batched", "batched"),
    "no_vectorize": PathCase({"vectorize": False}, "plain", "plain"),
}


class InitialStateRecorder:
    """A method that changes nothing, and copies each member's network and row weights."""

    def __init__(self):
        self.networks, self.weights = {}, {}

    def apply(self, member):
        self.networks[member.index] = copy.deepcopy(member.network)
        self.weights[member.index] = member.weights.clone()


def make_mlp(**options):
    return mlp(2, 1, (8,), **options).double()


def select_first_column(points):
    return points[:, :1]


def create_all_methods():
    repulsion = Repulsive(select_first_column, NearData(1), bandwidth=1, redraw=True)
    return [Bootstrap(), Anchored(), RandomizedPrior(), repulsion]


def draw_normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def call_network(network, x):
    if isinstance(x, dict):
        return network(**x)
    return network(*x) if isinstance(x, tuple) else network(x.clone())


def run_plain_loop(network, compute_loss, step_count, make_optimizer=torch.optim.Adam):
    """Returns the loss before each step."""
    optimizer = make_optimizer([p for p in network.parameters() if p.requires_grad])

    def closure():
        optimizer.zero_grad()
        loss = compute_loss(network)
        loss.backward()
        return loss

    def take_step():
        if isinstance(optimizer, torch.optim.LBFGS):
            return optimizer.step(closure)
        loss = closure()
        optimizer.step()
        return loss

    return [take_step().item() for _ in range(step_count)]


def train_stepwise(make, x, y, method=None, *, steps, weights=None, **options):
    """Like ``fit``, through ``Trainer.step``."""
    trainer = Trainer(make, method, **options)
    for _ in range(steps):
        trainer.step(x, y, weights=weights)
    return trainer.ensemble


def assert_same_state(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(
        actual.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance
    )


def assert_matches_plain_loop(make, x, y, steps=8, tolerance=1e-9, train=fit, **options):
    """Compares every member's final state and losses. Returns the ensemble."""
    recorder = InitialStateRecorder()
    ensemble = train(make, x, y, recorder, members=3, steps=steps, dtype=torch.float64, **options)
    error = options.get("error", functional.mse_loss)
    optimizer = options.get("optimizer", torch.optim.Adam)
    assert len(recorder.networks) == 3
    for index, network in recorder.networks.items():
        compute_loss = partial(_compute_mean_error, error, x, y)
        losses = run_plain_loop(network, compute_loss, steps, optimizer)
        assert_same_state(ensemble.member(index), network, tolerance)
        expected = torch.tensor(losses, dtype=torch.float64)
        torch.testing.assert_close(ensemble.history.error[index], expected)
    return ensemble


def _compute_mean_error(error, x, y, network):
    return error(call_network(network, x), y).mean()
