"""QLearning, with its one setting, against its rivals. It needs the ``agents`` extra."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from benchmarks import dqn, study
from benchmarks.bootstrapped import BootstrappedHeads
from repulsive import Episode, QLearning, explore

OURS, CONTROL, DQN = "repulsion", "no repulsion", "Stable-Baselines3"
GREEDY, HEADS = "epsilon-greedy", "heads with priors"
# The rivals' one setting is tuned over these values: the final epsilon, and the priors' scale.
KNOBS = {GREEDY: (0.02, 0.1, 0.3), HEADS: (0.1, 1, 10)}
SEED, TUNING_SEED, TEST_SEED = 0, 1000, 10_000


class PaysAtTheFlag(gymnasium.Wrapper):
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(terminated), terminated, truncated, info


def deep_sea(size: int, run: int) -> gymnasium.Env:
    """The agent flattens the cell's number to one lit pixel among ``size**2 + 1``."""
    return gymnasium.make("repulsive/DeepSea-v0", size=size, mapping_seed=run)


def four_rooms(run: int) -> gymnasium.Env:
    return gymnasium.make("repulsive/FourRooms-v0", rewards={(3, 3): 0.5, (10, 10): 1.0})


def breakout(run: int) -> gymnasium.Env:
    from minatar.gym import BaseEnv

    return gymnasium.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 1000)


def registered(name: str) -> Callable[[int], gymnasium.Env]:
    return lambda run: gymnasium.make(name)


class Task(NamedTuple):
    """A run's environment, its steps, its test episodes, and the mean return that solves it."""

    make: Callable[[int], gymnasium.Env]
    steps: int
    tests: int
    solved: float | None
    reaches_goal: Callable[[Episode], Any] = lambda episode: episode.rewards.max() > 0.9


def terminated(episode: Episode) -> bool:
    return episode.terminated


TASKS = {
    "MountainCar": Task(registered("MountainCar-v0"), 30_000, 30, -110, terminated),
    "sparse MountainCar": Task(
        lambda run: PaysAtTheFlag(gymnasium.make("MountainCar-v0")), 20_000, 20, 1
    ),
    "Acrobot": Task(registered("Acrobot-v1"), 25_000, 30, -100, terminated),
    "CartPole": Task(registered("CartPole-v1"), 30_000, 10, 475, lambda e: len(e.rewards) == 500),
    "four rooms": Task(four_rooms, 6000, 1, 26),  # The near reward pays at most 25.
    "Deep Sea 10": Task(partial(deep_sea, 10), 2000, 1, 0.9),
    "Deep Sea 20": Task(partial(deep_sea, 20), 20 * 600, 1, 0.9),
    "Deep Sea 30": Task(partial(deep_sea, 30), 30 * 1000, 1, 0.9),
    # Neither of these two was run before the agent's setting was fixed.
    "DoorKey 5x5": Task(
        registered("minigrid:MiniGrid-DoorKey-5x5-v0"), 10_000, 10, 0.8, terminated
    ),
    "Breakout": Task(breakout, 10_000, 30, None),
}
# How many runs our agent gets, its control, and each other rival.
RUNS = {
    "MountainCar": (10, 4, 4),
    "sparse MountainCar": (10, 10, 4),
    "Acrobot": (10, 4, 4),
    "CartPole": (10, 4, 4),
    "four rooms": (10, 10, 4),
    "Deep Sea 20": (10, 10, 4),
    "DoorKey 5x5": (4, 4, 4),
    "Breakout": (4, 4, 4),
}
DQN_RUNS, DEEPEST_RUNS = 2, 3
TRIALS = {"sparse MountainCar": 6000, "CartPole": 6000, "Deep Sea 10": 2000}


def build(agent: str, knob: float, steps: int) -> QLearning:
    if agent == GREEDY:  # Epsilon falls from 1 over the first fifth of the steps.
        return QLearning(curious=False, epsilon=lambda step: max(1 - 5 * step / steps, knob))
    if agent == HEADS:
        return BootstrappedHeads(prior_scale=knob)
    return QLearning() if agent == OURS else QLearning(repulsion=0)


def score(task: Task, policy: Callable[[Any], int], run: int) -> float:
    """The policy's mean return on episodes that training did not see."""
    env, total = task.make(run), 0.0
    for number in range(task.tests):
        observation, over = env.reset(seed=TEST_SEED + 100 * run + number)[0], False
        while not over:
            observation, reward, *ends, _ = env.step(policy(observation))
            total, over = total + float(reward), any(ends)
    return total / task.tests


def first_goal(task: Task, episodes: list[Episode]) -> int | None:
    """The steps taken by the end of the first episode that reached the goal."""
    steps = np.cumsum([len(episode.rewards) for episode in episodes])
    return next((n for n, e in zip(steps, episodes, strict=True) if task.reaches_goal(e)), None)


def contest(
    task: str, agent: str, knob: float, runs: int, steps: int, seed: int
) -> list[study.Record]:
    problem, numbers = TASKS[task], range(seed, seed + runs)
    if agent == DQN:
        policies = (dqn.trained(problem.make(run), task, steps, run) for run in numbers)
        scores = map(partial(score, problem), policies, numbers)
        return [{"run": run, "score": value, "found": None} for run, value in enumerate(scores)]
    envs, learner = map(problem.make, numbers), build(agent, knob, steps)
    rollouts = explore(envs.__next__, learner, steps=steps, runs=runs, seed=seed, progress=False)
    return [
        {
            "run": run,
            "score": score(problem, partial(rollouts.agent.policy, run=run), seed + run),
            "found": first_goal(problem, episodes),
        }
        for run, episodes in enumerate(rollouts.episodes)
    ]


def speed(agent: str, runs: int, steps: int) -> list[study.Record]:
    """Steps a processor second on MountainCar, start-up included. All update every other step."""
    make = partial(gymnasium.make, "MountainCar-v0")
    small = {"width": 64, "batch_size": 64} if "our sizes" in agent else {}

    def train(length: int) -> None:
        if agent == OURS:
            explore(make, QLearning(), steps=length, runs=runs, progress=False)
        else:
            dqn.trained(make(), "MountainCar", length, SEED, learning_starts=0, **small)

    train(1)  # For the imports.
    start = time.process_time()
    train(steps)
    return [{"rate": runs * steps / (time.process_time() - start)}]


def tuned_knobs(only: list[str]) -> dict[tuple[str, str], float]:
    """Each rival's setting for each task: that of best mean rank, by score and then by first goal.

    Deep Sea, whose first returns are tiny, takes its own from the smaller Deep Sea.
    """
    jobs = [
        {"task": task, "agent": agent, "knob": knob, "runs": 3, "steps": steps, "seed": TUNING_SEED}
        for task, steps in TRIALS.items()
        for agent in KNOBS
        for knob in KNOBS[agent]
    ]
    rows = study.run("model_free_tuning", contest, jobs, {}, only=only).fillna({"found": np.inf})
    by_task = rows.groupby(["agent", "task"])
    rows["rank"] = by_task.score.rank(ascending=False) + by_task.found.rank() / 100
    knobs = {}
    for task in RUNS:
        trials = rows[rows.task == "Deep Sea 10"] if "Deep Sea" in task else rows
        ranks = trials.groupby(["agent", "knob"])["rank"].mean()
        knobs |= {(task, agent): float(ranks[agent].idxmin()) for agent in KNOBS}
    return knobs


def main() -> None:
    only = study.arguments(__doc__).only
    entries = [(OURS, 20, 8000), (OURS, 1, 8000), (OURS, 1, 32_000)]
    entries += [(DQN, 1, 3000), (f"{DQN} at our sizes", 1, 3000)]
    jobs = [{"agent": agent, "runs": runs, "steps": steps} for agent, runs, steps in entries]
    study.run("model_free_speed", speed, jobs, {}, only=only)

    knobs = tuned_knobs(only)
    entries = [(task, OURS, runs[0]) for task, runs in RUNS.items()]
    entries += [(task, CONTROL, runs[1]) for task, runs in RUNS.items()]
    entries += [(task, agent, runs[2]) for agent in KNOBS for task, runs in RUNS.items()]
    entries += [(task, DQN, DQN_RUNS) for task in dqn.PUBLISHED]
    entries += [("Deep Sea 30", OURS, DEEPEST_RUNS)]
    jobs = [
        {"task": task, "agent": agent, "knob": knobs.get((task, agent), 0)}
        | {"runs": runs, "steps": TASKS[task].steps, "seed": SEED}
        for task, agent, runs in entries
    ]
    study.run("model_free", contest, jobs, {}, only=only)


if __name__ == "__main__":
    main()
