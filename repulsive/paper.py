"""The paper's experiments as functions, shared by the chapters and the side studies."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from repulsive import (
    PSRL,
    Anchored,
    FixedDropout,
    Learner,
    ListedStates,
    LogUniform,
    Rollouts,
    bimodal_reward,
)
from repulsive.agents.learners import Lesson

# The paper's successes out of 38, and its returns.
TABLE_1 = {
    "repulsion": (36, 6.15),
    "ε-greedy 0.95": (12, 5.85),
    "ε-greedy 0.9": (10, 5.94),
    "ε-greedy 0.5": (10, 5.71),
}


def truth(x: Any) -> np.ndarray:
    """The 1D experiment's function: the reward, moved to [-0.5, 0.5] and stretched."""
    return 2 * bimodal_reward(np.asarray(x) + 0.5) - 1


def ten_points(seed: int = 2020) -> tuple[np.ndarray, np.ndarray]:
    """The 1D experiment's data. The default is the draw of the authors' follow-up paper."""
    x = (np.random.RandomState(seed).rand(10) - 1) / 2
    return x, truth(x)


class MeanAnchored(Anchored):
    """The anchoring of the authors' follow-up paper, which averages the pull over each tensor."""

    def _get_variance(self, network: nn.Module, name: str) -> float:
        return super()._get_variance(network, name) * network.get_parameter(name).numel()


def wide_prior(first_layer: float) -> dict[str, float]:
    """Prior variances for the 1D network, after Pearce et al.: broad in the first layer."""
    layers = {"0": first_layer, "2": 1 / 64, "4": 1 / 64}
    return {f"{n}.{part}": v for n, v in layers.items() for part in ("weight", "bias")}


class ChannelsFirst(nn.Module):
    """From Gymnasium's ``(rows, height, width, 3)`` to PyTorch's order."""

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return frames.permute(0, 3, 1, 2)


def rooms_cnn(dropout: float = 0.0) -> nn.Sequential:
    """The network of appendix C.1."""
    layers: list[nn.Module] = [ChannelsFirst()]
    for channels, side in (3, 13), (6, 6):
        layers.append(nn.Conv2d(3, channels, 3, padding=1))
        if dropout:
            layers.append(FixedDropout(dropout, (channels, side, side)))
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3 * 3 * 6, 1))


def line() -> gymnasium.Env:
    return gymnasium.make("repulsive/Line-v0")


class KeptNetworks(PSRL):
    """A baseline that draws no fresh networks: it trains its two further after each episode."""

    def sample(self, name: str, data: Lesson, pool: Any, seed: int, repel: bool) -> np.ndarray:
        learner = Learner(steps=self.steps, lr=self.lr)
        learner.ensemble = self.networks.get(name)
        predictions = learner.answer(data, seed, repel)
        assert learner.ensemble
        self.networks[name] = learner.ensemble
        return predictions


def line_agent(
    *,
    repel: bool = True,
    epsilon: float | Callable[[int], float] = 0.0,
    fresh: bool = True,
    standardise: bool = True,
    count_repeats: bool = False,
    one_hot: bool = True,
    steps: int = 300,
    lr: float = 2e-2,
    sigma: tuple[float, float] = (1e-3, 10**-0.5),
) -> PSRL:
    """Algorithm 1 on the line. The keywords after ``epsilon`` are choices that we had to make."""
    moves = np.arange(-3, 4)[:, None] / (2 if standardise else 9)
    return (PSRL if fresh else KeptNetworks)(
        ListedStates(np.arange(10) / 9, standardise=standardise),
        points=np.linspace(0, 1, 1001),
        weight=3e-3 if repel else 0,
        bandwidth=LogUniform(*sigma),
        epsilon=epsilon,
        steps=steps,
        lr=lr,
        action_codes=None if one_hot else moves,
        count_repeats=count_repeats,
    )


def has_succeeded(rollouts: Rollouts) -> np.ndarray:
    """Whether each run has visited the best state by each episode, ``(runs, episodes)``."""
    best = bimodal_reward(np.arange(10) / 9).argmax() / 9
    return rollouts.each(lambda episode: np.isclose(episode.observations, best).any()).cumsum(1) > 0


class Diary(list):
    """A callback for ``explore`` that keeps what the agents on the line drew after each episode."""

    positions = np.linspace(0, 1, 46)

    def __call__(self, agent: Any) -> None:
        states, ensemble = agent.states, agent.networks["reward"]
        record = {
            "reward": ensemble(states.encode(self.positions))[..., 0].numpy(),
            "moves": agent.values.argmax(1) - 3,
        }
        if ensemble.draws:
            record["points"] = (
                ensemble.draws["points"][..., 0].numpy() * states.scale + states.centre
            )
            record["sigma"] = ensemble.draws["bandwidth"].numpy()
        self.append(record)
