"""Action values: their network, their error, and the returns that they learn."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from repulsive.agents.memory import Columns
from repulsive.models import mlp

_WIDTH = 64
_LAMBDA = 0.9
_WIDENING = 0.5


class Signals(NamedTuple):
    """What each head learns from each step. All broadcast to ``(runs, stretches, steps, heads)``.

    Attributes:
        rewards: What the step pays.
        discounts: What its future counts for: 0 if the episode terminated.
        used: Whether the head learns from it.
        widened: Whether the head's worse actions are valued lower than they are. That leaves the
            best policy as it is, and keeps errors from hiding it (advantage learning).
        ceiling: The most that any state can be worth. Errors in a maximum would add up beyond it.
    """

    rewards: np.ndarray
    discounts: np.ndarray
    used: np.ndarray
    widened: np.ndarray
    ceiling: np.ndarray


def value_network(inputs: int, outputs: int) -> nn.Module:
    """An MLP that starts at 0, so that no action looks better before a reward says so."""
    network = mlp(inputs, outputs, (_WIDTH, _WIDTH), activation=_normalised_relu)
    for parameter in network[-1].parameters():
        nn.init.zeros_(parameter)
    return network


def _normalised_relu() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(_WIDTH, elementwise_affine=False), nn.ReLU())


class Duelling(nn.Module):
    """For each head, the state's value plus each action's advantage, which is often far smaller."""

    def __init__(self, network: nn.Module, heads: int, actions: int) -> None:
        super().__init__()
        self.network, self.heads, self.actions = network, heads, actions

    def forward(self, x: Tensor) -> Tensor:
        outputs, wanted = self.network(x), self.heads * (1 + self.actions)
        if outputs.shape[1:] != (wanted,):
            raise ValueError(f"the network must give {wanted} outputs; got {outputs.shape[1:]}")
        state, advantages = outputs.unflatten(1, (self.heads, -1)).split([1, self.actions], 2)
        return (advantages + (state - advantages.mean(2, keepdim=True))).flatten(1)


def error(outputs: Tensor, y: Tensor) -> Tensor:
    """``y`` holds a target for each output, and then whether each is used."""
    targets, used = y.chunk(2, 1)
    gaps = (outputs - targets) * used
    return (gaps * gaps).sum(1)


def lesson(
    states: np.ndarray, steps: Columns, heads: np.ndarray, bonuses: np.ndarray, signals: Signals
) -> tuple[np.ndarray, np.ndarray]:
    """Rows for :func:`error`, from stretches of steps and the values at all their states."""
    runs, stretches, length = steps["action"].shape
    taken = (steps["action"][..., None] == np.arange(heads.shape[-1])).astype(np.float32)
    value, bonus = (
        np.einsum("rstha,rsta->rsth", own[:, :, :-1], taken) for own in (heads, bonuses)
    )
    best = np.moveaxis(heads, -1, 0).copy().max(0)  # NumPy is slow along a short last axis.
    regret = best[:, :, :-1] - value
    traces = _LAMBDA * (steps["real"][..., None] & (regret == 0))
    ahead = np.minimum(best[:, :, 1:], signals.ceiling)
    returns = lambda_returns(signals.rewards, signals.discounts, ahead, traces, bonus)
    y = np.empty((runs, stretches, length, 2, *heads.shape[3:]), np.float32)
    y[:, :, :, 0] = (returns - _WIDENING * signals.widened * regret)[..., None]
    y[:, :, :, 1] = signals.used[..., None] * taken[..., None, :]
    # Neighbouring steps are alike, so each row comes from another stretch than the one before.
    order = np.arange(stretches * length) * (length + 1) % (stretches * length)
    x = states.reshape(runs, -1, states.shape[-1]).take(order + order // length, 1)
    return x, y.reshape(runs, len(order), -1).take(order, 1)


def lambda_returns(
    rewards: np.ndarray,
    discounts: np.ndarray,
    best: np.ndarray,
    traces: np.ndarray,
    bonuses: np.ndarray,
) -> np.ndarray:
    """Watkins's returns along stretches of steps. Every argument is ``(..., steps, heads)``.

    Args:
        rewards: What each step paid.
        discounts: What its future counts for.
        best: The highest action value at its arrival.
        traces: How far the step before may rely on this one: lambda if its action is greedy, or 0.
        bonuses: The share of its pair's value that is 1, whatever its return.
    """
    by_step = (rewards + discounts * best, discounts, best, traces, bonuses)
    returns, discounts, best, traces, bonuses = (np.moveaxis(own, -2, 0).copy() for own in by_step)
    for t in reversed(range(1, len(returns))):
        followed = bonuses[t] + (1 - bonuses[t]) * returns[t]
        returns[t - 1] += discounts[t - 1] * traces[t] * (followed - best[t - 1])
    return np.moveaxis(returns, 0, -2)
