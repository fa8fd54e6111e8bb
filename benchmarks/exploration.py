"""The default agent and its rivals on the line, deceptive landscapes, four rooms and Deep Sea."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import study
from benchmarks.landscapes import SIDE, STEPS, Landscape
from benchmarks.tabular_psrl import PosteriorWorld
from repulsive import (
    Agent,
    Bootstrap,
    CountedWorld,
    Learner,
    ListedStates,
    LogUniform,
    Optimistic,
    RandomizedPrior,
    Repulsive,
    Sampled,
    explore,
    paper,
)
from repulsive.envs import FourRooms

OURS = "optimistic repulsion"
# One setting of each rival is tuned over four values, on tasks and seeds that are not reported.
KNOBS: dict[str, tuple[float, ...]] = {
    "optimistic prior": (1, 3, 10, 30),  # scale
    "repulsion": (0.1, 0.3, 1, 3),  # largest sigma
    "randomized prior": (1, 3, 10, 30),  # scale
    "bootstrap": (1e-3, 3e-3, 1e-2, 3e-2),  # learning rate
    "plain": (1e-3, 3e-3, 1e-2, 3e-2),  # learning rate
    "epsilon-greedy": (0.03, 0.1, 0.3, 0.5),  # epsilon
    "tabular PSRL": (0.1, 0.3, 1, 3),  # prior standard deviation of rewards
}
# Each task's runs, its episodes, and the task on which its settings are tuned.
CONTESTS = {
    "line": (38, 50, "landscape 1D"),
    "landscape 1D": (30, 25, "landscape 1D"),
    "landscape 2D": (30, 25, "landscape 2D"),
    "four rooms": (10, 40, "tuning rooms"),
    "deep sea 10": (8, 100, "deep sea 7"),
    "deep sea 20": (8, 400, "deep sea 7"),
}
TRIALS = {
    "landscape 1D": (12, 25),
    "landscape 2D": (12, 25),
    "tuning rooms": (5, 30),
    "deep sea 7": (6, 49),
}
COUNTED = ("four rooms", "deep sea 10", "deep sea 20")
DECOY, PRIZE, TUNING_PRIZE = (3, 3), (10, 10), (10, 4)


class Task(NamedTuple):
    """An environment for each run, their best returns, and a list of the states.

    With ``network``, the options that give a learner this task's reward network, moves are counted.
    """

    envs: list[gymnasium.Env]
    best: Any
    states: ListedStates
    network: dict[str, Any] | None = None


class NumberedReward(nn.Module):
    """From a state's number and a one-hot action to a reward: an MLP on the one-hot state.

    It looks its first layer up, which is several times faster than multiplying by zeros.
    """

    def __init__(self, states: int) -> None:
        super().__init__()
        self.first, self.heads = nn.Parameter(torch.randn(states, 32)), nn.Linear(32, 2)
        nn.init.normal_(self.heads.weight, std=0.25)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first.index_select(0, x[:, 0].long()).relu()
        return (self.heads(hidden) * x[:, 1:]).sum(1, keepdim=True)


def lattice(side: int, dimensions: int) -> ListedStates:
    return ListedStates(list(product(np.linspace(0, 1, side), repeat=dimensions)))


def line(runs: int, seed: int) -> Task:
    best = paper.bimodal_reward(np.array([3, 6] + [7] * 8) / 9).sum()
    return Task([paper.line() for _ in range(runs)], best, lattice(10, 1))


def landscapes(dimensions: int, runs: int, seed: int) -> Task:
    envs: list[Any] = [Landscape(dimensions, seed + run) for run in range(runs)]
    return Task(envs, [env.best_return() for env in envs], lattice(SIDE[dimensions], dimensions))


def rooms(prize: tuple[int, int], runs: int, seed: int, **training: int) -> Task:
    rewards, maze = {DECOY: 0.5, prize: 1.0}, FourRooms()
    envs = [gymnasium.make("repulsive/FourRooms-v0", rewards=rewards) for _ in range(runs)]
    # Walk there from (1, 1), then step off and on. The decoy is on the way to one prize.
    best = (104 - sum(prize)) // 2 + 0.5 * (prize == PRIZE)
    states = ListedStates([maze.frame(cell) for cell in maze.cells])
    return Task(envs, best, states, {"make": paper.rooms_cnn, **training})


def deep_sea(size: int, runs: int, seed: int) -> Task:
    make = partial(gymnasium.make, "repulsive/DeepSea-v0", size=size)
    states = ListedStates(np.arange(size**2 + 1), standardise=False)
    network = {"make": partial(NumberedReward, len(states)), "replay": True}
    return Task([make(mapping_seed=seed + run) for run in range(runs)], 0.99, states, network)


TASKS: dict[str, Callable[[int, int], Task]] = {
    "line": line,
    "landscape 1D": partial(landscapes, 1),
    "landscape 2D": partial(landscapes, 2),
    "four rooms": partial(rooms, PRIZE),
    "tuning rooms": partial(rooms, TUNING_PRIZE, steps=200, batch_size=16),  # Shorter, to save time
} | {f"deep sea {size}": partial(deep_sea, size) for size in (7, 10, 20)}


def reward_learner(name: str, knob: float, **network: Any) -> Learner:
    """The only part in which the neural agents differ, besides epsilon."""
    if name == OURS:
        return Optimistic(**network)
    if name == "optimistic prior":
        return Optimistic(method=RandomizedPrior(knob), **network)
    methods: dict[str, Callable[..., Any]] = {
        "repulsion": lambda previous, pool: Repulsive(
            previous, pool, n_points=2, bandwidth=LogUniform(knob / 10, knob)
        ),
        "randomized prior": lambda previous, pool: RandomizedPrior(knob),
        "bootstrap": lambda previous, pool: Bootstrap(),
    }
    if name in ("bootstrap", "plain"):
        network["lr"] = knob
    return Sampled(method=methods.get(name), rescale=True, **network)


def build(task: Task, name: str, knob: float) -> Agent:
    """An agent that has the library's defaults, but for a rival's one tuned setting."""
    world: Any
    if name == "tabular PSRL":
        world = PosteriorWorld(task.states, prior_std=knob)
    elif name == "R-max":
        world = CountedWorld(task.states)
    elif task.network:
        reward = reward_learner(name, knob, **task.network)
        on_arrival = len(task.states.shape) > 1  # The CNN takes a frame, and no action.
        world = CountedWorld(task.states, reward=reward, reward_on_arrival=on_arrival)
    else:
        world = Agent.for_space(task.envs[0].observation_space).world
        world.reward = reward_learner(name, knob)
    return Agent(world, epsilon=knob if name == "epsilon-greedy" else 0)


def contest(
    task: str, agent: str, knob: float, runs: int, episodes: int, seed: int
) -> list[study.Record]:
    """Each run's returns, and the first episode in which it reached the best state."""
    problem = TASKS[task](runs, seed)
    rollouts = explore(
        iter(problem.envs).__next__,
        build(problem, agent, knob),
        episodes=episodes,
        runs=runs,
        seed=seed,
        max_steps=STEPS if task.startswith("landscape") else None,
        progress=False,
    )
    top = 0.79 if task == "line" else 0.99
    found = rollouts.each(lambda episode: episode.rewards.max() > top)
    rows = [
        {
            "run": run,
            "best": float(np.broadcast_to(problem.best, runs)[run]),
            "found": int(found[run].argmax()) + 1 if found[run].any() else None,
            "returns": returns.round(3).tolist(),
        }
        for run, returns in enumerate(rollouts.returns)
    ]
    if task == "line":  # The paper's table is discounted.
        for row, returns in zip(rows, rollouts.discounted(0.99), strict=True):
            row["discounted"] = returns.round(3).tolist()
    return rows


def main() -> None:
    only = study.arguments(__doc__).only
    jobs = [
        {"task": task, "agent": agent, "knob": knob}
        | {"runs": runs, "episodes": episodes, "seed": 1000}
        for task, (runs, episodes) in TRIALS.items()
        for agent in KNOBS
        for knob in KNOBS[agent]
    ]
    tuning = study.run("exploration_tuning", contest, jobs, {}, only=only)
    tuning["share"] = tuning.returns.map(np.mean) / tuning.best
    shares = tuning.groupby(["task", "agent", "knob"]).share.mean()
    jobs = []
    for task, (runs, episodes, trial) in CONTESTS.items():
        knobs = {agent: float(shares[trial, agent].idxmax()) for agent in KNOBS}
        untuned = {OURS: Optimistic.bandwidth} | ({"R-max": 0} if task in COUNTED else {})
        jobs += [
            {"task": task, "agent": agent, "knob": knob}
            | {"runs": runs, "episodes": episodes, "seed": 0}
            for agent, knob in (untuned | knobs).items()
        ]
    study.run("exploration", contest, jobs, {}, only=only)


if __name__ == "__main__":
    main()
