"""The paper's Algorithm 1: posterior sampling, with repelled networks as the samples."""

from collections import Counter
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn

from repulsive.agents.learners import Lesson, beside, distinct
from repulsive.agents.neighbours import Steps
from repulsive.agents.planning import Table, value_iteration
from repulsive.agents.protocol import Step, Task, best_action, check_epsilon, check_policy
from repulsive.agents.saving import Saves
from repulsive.agents.states import ListedStates, hashable
from repulsive.ensemble import Ensemble
from repulsive.methods import Repulsive, WithoutIdleWarning
from repulsive.models import mlp
from repulsive.sampling import FromPool, LogUniform, Uniform
from repulsive.training import cosine, fit


@dataclass
class PSRL(Saves):
    """The paper's agent. Moves are deterministic, and the state reached decides the reward.

    Args:
        states: The states to plan over.
        points: The observations from which repulsive points are drawn. By default, the states.
        weight: The paper's lambda. With 0, the networks are plain.
        bandwidth: The distribution of the paper's sigma.
        n_points: The number of repulsive points.
        epsilon: The chance of a random action, or a function from the episode's number to it.
        discount: What the planner multiplies a reward by for each step that it lies ahead.
        steps: Optimiser steps of each network after each episode.
        lr: The peak learning rate. It falls to zero along a cosine.
        action_codes: How networks are given each action, ``(actions, k)``. By default, one-hot.
        count_repeats: Weigh each distinct row by how often it was seen, instead of once.

    Attributes:
        networks: The latest ``"reward"`` and ``"transition"`` ensembles: a member for each run.
        values: The planned action values, ``(runs, actions, states)``.
    """

    states: ListedStates
    points: Any = None
    _: KW_ONLY
    weight: float = 3e-3
    bandwidth: Uniform = LogUniform(1e-3, 10**-0.5)  # noqa: RUF009  It is frozen.
    n_points: int = 2
    epsilon: float | Callable[[int], float] = 0.0
    discount: float = 0.99
    steps: int = 300
    lr: float = 2e-2
    action_codes: Any = None
    count_repeats: bool = False
    episodic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon)
        self.episode = 0
        self.sizes: dict[str, tuple[int, int]] = {}
        self.networks: dict[str, Ensemble] = {}

    def start(self, task: Task) -> None:
        if not hasattr(self, "task"):
            self.data: list[Counter[tuple[Any, ...]]] = [Counter() for _ in task.rngs]  # D = {}
        self.task, past = task, [self.episode] if self.episode else []
        self.seeds = np.random.default_rng([task.seed, 0, 4, *past])

    def act(self, observations: dict[int, Any]) -> dict[int, int]:
        """Follow the policy. The first is uniform."""
        epsilon = self.epsilon(self.episode) if callable(self.epsilon) else self.epsilon
        actions = {}
        for run, observation in observations.items():
            rng = self.task.rngs[run]
            if self.episode == 0 or rng.random() < epsilon:
                action = int(rng.integers(self.task.actions.n))
            else:
                action = best_action(self.values[run, :, self.states.number(observation)], rng)
            actions[run] = int(self.task.actions.start + action)
        return actions

    def observe(self, steps: dict[int, Step]) -> None:
        """Add (s, a, r, s') to D."""
        for run, step in steps.items():
            s, s_next = hashable(step.observation), hashable(step.arrival)
            a = step.action - int(self.task.actions.start)
            self.data[run][s, a, step.reward, s_next, step.terminated] += 1

    def learn(self, exploring: bool) -> None:
        """Sample a model, and make its optimal policy ours."""
        seed, states = int(self.seeds.integers(2**32)), beside(self.states.points)
        pool = states if self.points is None else beside(self.states.encode(self.points))
        data, once = list(map(self.columns, self.data)), not self.count_repeats

        # Sample a reward function R, using pairs (s', r).
        rows = [distinct(d.arrivals, d.rewards, d.counts, once) for d in data]
        rewards = self.sample("reward", Lesson.of(rows, [states]), pool, seed + 2, exploring)

        # Sample a transition function T, using pairs ((s, a), s'). It learns s' - s.
        rows = [
            distinct(beside(d.starts, self.codes[d.actions]), d.arrivals - d.starts, d.counts, once)
            for d in data
        ]
        pairs, pool = self.with_every_action(states), self.with_every_action(pool)
        moves = self.sample("transition", Lesson.of(rows, [pairs]), pool, seed, exploring)

        # Define the approximate model (R, T).
        models = list(map(self.model, rewards, pairs[:, : states.shape[1]] + moves, data))

        # Find its optimal policy.
        self.values = value_iteration(models, self.discount)
        self.episode += 1

    def sample(self, name: str, data: Lesson, pool: Any, seed: int, repel: bool) -> np.ndarray:
        """A fresh network's answers. It is repelled from the last one, or at first a plain one."""
        self.sizes[name] = data.x.shape[-1], data.y.shape[-1]
        method = None
        if repel and self.weight:
            method = Repulsive(
                self.networks.get(name) or self.fitted(name, data, seed + 1), FromPool(pool),
                n_points=self.n_points, weight=self.weight, bandwidth=self.bandwidth,
            )  # fmt: skip
        self.networks[name] = self.fitted(name, data, seed, method)
        return self.networks[name](data.queries, per_member=True).numpy()

    def fitted(self, name: str, data: Lesson, seed: int, method: Any = None) -> Ensemble:
        # The paper draws tiny bandwidths on purpose.
        return fit(
            self.maker(name), data.x, data.y, WithoutIdleWarning(method), members=len(data.x),
            steps=self.steps, seed=seed, lr=cosine(self.lr, self.steps), batch_size=128,
            weights=data.weights, per_member=True, progress=False,
        )  # fmt: skip

    def model(self, rewards: np.ndarray, ends: np.ndarray, data: Steps) -> Table:
        """Each pair leads to the state nearest to its end, unless it was seen to terminate."""
        arrivals = self.states.locate(ends)[0][:, 0]
        last, goes_on = data.at(data.terminated), np.ones((len(self.codes), len(self.states)))
        goes_on[last.actions, self.states.locate(last.starts)[0][:, 0]] = 0
        paid = rewards[arrivals].reshape(goes_on.shape).astype(float)
        return Table(paid, np.arange(len(ends)), arrivals, goes_on.ravel())

    def policy(self, observation: Any, run: int = 0) -> int:
        """The best action under a run's latest plan.

        Args:
            observation: One observation, as the environment gives it.
            run: Which of the independent runs acts, counting from 0.
        """
        check_policy(self, observation, run, hasattr(self, "values"))
        best = self.values[run, :, self.states.number(observation)].argmax()
        return int(self.task.actions.start + best)

    def maker(self, name: str) -> Callable[[], nn.Module]:
        inputs, outputs = self.sizes[name]
        return lambda: mlp(inputs, outputs)

    def columns(self, data: Counter[tuple[Any, ...]]) -> Steps:
        s, a, r, s_next, terminated = map(np.array, zip(*data, strict=True))
        s, s_next = (
            beside(self.states.encode(o.reshape(-1, *self.states.shape))) for o in (s, s_next)
        )
        return Steps(s, a, r, s_next, terminated, np.array([*data.values()]))

    @property
    def codes(self) -> np.ndarray:
        given = self.action_codes
        return np.eye(int(self.task.actions.n)) if given is None else np.asarray(given)

    def with_every_action(self, states: np.ndarray) -> np.ndarray:
        return beside(np.tile(states, (len(self.codes), 1)), self.codes.repeat(len(states), 0))
