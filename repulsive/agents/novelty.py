"""How new a pair of state and action is: the size of a repelled network ``h``.

This is Equation 1 with the reference 0. ``h`` learns 0 at the pairs that were tried, and is pushed
away from 0 at the other actions, and at every action of nearby states.
"""

import numpy as np
import torch
from torch import Tensor, nn

from repulsive.agents.memory import Columns, Memory
from repulsive.losses import similarity_loss
from repulsive.models import Sine

# One output would cross 0 by accident, and at 0 the push has no gradient.
_OUTPUTS = 8
_WAVES, _FREQUENCY = 64, 1.5
_HALF_NEW = 1.2  # The squared size of h at which the bonus is a half.


def network(inputs: int, actions: int) -> nn.Module:
    """Random waves, so that it can rise in narrow gaps. It starts at a bandwidth from 0."""
    waves, sums = nn.Linear(inputs, _WAVES), nn.Linear(_WAVES, actions * _OUTPUTS)
    nn.init.normal_(waves.weight, std=_FREQUENCY)
    nn.init.uniform_(waves.bias, -torch.pi, torch.pi)
    nn.init.normal_(sums.weight, std=(2 / _WAVES) ** 0.5)
    return nn.Sequential(waves, Sine(), sums)


def lesson(
    memory: Memory, rows: int, actions: int, repulsion: float, rng: np.random.Generator
) -> Columns:
    """States, and the weights of both terms of the loss for each of their actions."""
    places = memory.draw(rows, rng)
    states = memory.units.standardised(memory.columns["observation"][places])
    tried = memory.columns["action"][places, None] == np.arange(actions)
    # Every fourth is moved a little, and is then only a repulsive point.
    moved, tried[1::4] = states[1::4], False
    moved += rng.standard_normal(moved.shape, np.float32) / max(states.shape[1], 4) ** 0.5
    return {"states": states, "weights": np.hstack([tried, repulsion * ~tried], dtype=np.float32)}


def loss(outputs: Tensor, weights: Tensor) -> Tensor:
    pull, push = weights.chunk(2, 1)
    h = outputs.unflatten(1, (-1, 1, _OUTPUTS))
    similarity = similarity_loss(h, h.new_zeros(1, _OUTPUTS), 1.0, check=False)
    return (pull * (h * h).sum((2, 3)) + push * similarity).sum(1)


def bonus(outputs: np.ndarray) -> np.ndarray:
    """For each action: near 0 within a bandwidth of 0, and near 1 beyond it."""
    h = outputs.reshape(*outputs.shape[:-1], -1, _OUTPUTS)
    size = (np.einsum("...k,...k", h, h) / _HALF_NEW) ** 3
    return size / (1 + size)
