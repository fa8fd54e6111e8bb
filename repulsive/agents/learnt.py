"""A model of an environment in which networks predict rewards and moves."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from repulsive.agents.learners import Learner, Lesson, Optimistic, beside, distinct
from repulsive.agents.neighbours import Steps, averaged, is_random, nearest
from repulsive.agents.planning import Table
from repulsive.agents.protocol import Step, Task
from repulsive.agents.states import GridStates, ListedStates, hashable

_FAR = 100.0  # In encoded units, in which a grid spans 4.


@dataclass
class LearntWorld:
    """Networks predict rewards and moves, for as long as the world looks deterministic.

    Where an observation recurs exactly, what happened there overrules the networks. A pair of
    state and action ends the episode if the nearest step with that action did, and, where arrivals
    foretell endings, so did the nearest arrival. Once a run's steps show that chance plays a part,
    its model averages over many of the nearest steps instead.

    Args:
        states: What to plan over: :class:`ListedStates` or :class:`GridStates`.
        reward: Learns the reward from rows of ``(state, action, next state)``. State and action
            are blanked while the steps show that they do not matter.
        transition: Learns the change of state from rows of ``(state, action)``.
    """

    states: ListedStates | GridStates
    _: KW_ONLY
    reward: Learner = field(default_factory=Optimistic)
    transition: Learner = field(default_factory=Learner)

    def begin(self, task: Task) -> None:
        self.steps: list[Counter[tuple[Any, ...]]] = [Counter() for _ in task.rngs]

    def start(self, task: Task) -> None:
        self.codes, self.shape = np.eye(int(task.actions.n)), task.observations.shape or (-1,)
        self.unplanned: list[set[tuple[Any, int]]] = [set() for _ in task.rngs]

    def observe(self, run: int, step: Step) -> None:
        key = hashable(step[0]), step.action, step.reward, hashable(step.arrival), step.terminated
        if key not in self.steps[run]:
            self.unplanned[run].add(key[:2])
        self.steps[run][key] += 1

    def is_outdated(self, run: int, observation: Any, action: int) -> bool:
        return not self.random[run] and (hashable(observation), action) in self.unplanned[run]

    def dither(self, run: int) -> float:
        """The chance of a random action. Where luck plays a part, one try proves nothing."""
        return self.random[run] * self.doubts[run]

    def action_values(self, run: int, values: np.ndarray, observation: Any) -> np.ndarray:
        """Read ``(actions, states)`` values at one observation."""
        corners, shares = self.spaces[run].locate(self.spaces[run].encode([observation]))
        return values[:, corners[0]] @ shares[0]

    def learn(self, seed: int, exploring: bool) -> None:
        observations = ([seen for step in own for seen in (step[0], step[3])] for own in self.steps)
        self.spaces = [self.states.around(np.array(own)) for own in observations]
        seen = [self._seen(run) for run in range(len(self.steps))]
        self.random = list(map(is_random, seen))
        self.doubts = [(30 / steps.counts.sum()) ** 0.5 for steps in seen]
        self.tables = [] if all(self.random) else self._predicted(seen, seed, exploring)
        self.exploring = exploring

    def table(self, run: int) -> Table:
        self.unplanned[run].clear()
        if self.random[run]:
            return averaged(self._seen(run), self.spaces[run], len(self.codes), self.exploring)
        return self.tables[run].overruled_by(_remembered(self._seen(run), self.spaces[run]))

    def _seen(self, run: int) -> Steps:
        steps, encode = self.steps[run], self.spaces[run].encode
        seen = Steps(*map(np.array, (*zip(*steps, strict=True), list(steps.values()))))
        starts, arrivals = (beside(encode(o.reshape(len(o), *self.shape))) for o in seen[:4:3])
        return seen._replace(starts=starts, arrivals=arrivals)

    def _predicted(self, seen: list[Steps], seed: int, exploring: bool) -> list[Table]:
        points, codes = beside(self.spaces[0].points), self.codes
        starts = np.tile(points, (len(codes), 1))
        pairs = beside(starts, codes.repeat(len(points), 0))
        tried = [beside(steps.starts, codes[steps.actions]) for steps in seen]
        rows = [distinct(x, s.arrivals - s.starts) for x, s in zip(tried, seen, strict=True)]
        moves = self.transition.answer(Lesson.of(rows, [pairs]), seed, exploring)
        ends = (starts + moves).clip(points.min(0), points.max(0))

        rows, queries = [], []
        for steps, x, end in zip(seen, tried, ends, strict=True):
            shown = not _arrival_decides_reward(steps)
            rows.append(distinct(beside(shown * x, steps.arrivals), *_rewards_to_learn(steps)))
            queries.append(beside(shown * pairs, end))
        rewards = self.reward.answer(Lesson.of(rows, queries), seed + 2, exploring)
        shaped = rewards.reshape(len(seen), len(codes), -1)
        return list(map(_with_endings, shaped, ends, seen, self.spaces))


def _rewards_to_learn(steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    # A final prize must not be smoothed onto nearby steps, where a plan could collect it often.
    used = ~steps.terminated | steps.terminated.all()
    # It still sets the bonus's scale, but less, as a bonus is paid at every step.
    usual = np.median(steps.rewards[used])
    return np.where(used, steps.rewards, usual + (steps.rewards - usual) / 10), used


def _arrival_decides_reward(steps: Steps) -> bool:
    """Whether no arrival paid two rewards, and two different rewards were each seen to recur."""
    paid, counts = np.unique(beside(steps.arrivals, steps.rewards), axis=0, return_counts=True)
    consistent = len(paid) == len(np.unique(paid[:, :-1], axis=0))
    return consistent and len(set(paid[counts > 1, -1])) > 1


def _with_endings(rewards: np.ndarray, ends: np.ndarray, steps: Steps, space: Any) -> Table:
    """The networks' answers, except that pairs end and pay as their nearest step did."""
    rewards, goes_on = rewards.astype(float), np.ones(rewards.shape, bool)
    may_end = _may_end_at(ends, steps).reshape(rewards.shape)
    for action in np.unique(steps.actions[steps.terminated]):
        own = steps.at(steps.actions == action)
        like = own.at(nearest(own.starts, beside(space.points), 1)[1][:, 0])
        ended = like.terminated & may_end[action]
        goes_on[action] = ~ended
        if not steps.terminated.all():
            rewards[action, ended] = like.rewards[ended]
    corners, shares = space.locate(ends)
    pairs = np.arange(len(ends)).repeat(corners.shape[1])
    return Table(rewards, pairs, corners.ravel(), shares.ravel() * goes_on.ravel()[pairs])


def _may_end_at(ends: np.ndarray, steps: Steps) -> np.ndarray:
    """If a goal is a place, an action that is rare near it must not seem to reach it from afar."""

    def surprises(points: np.ndarray) -> int:
        return int(
            (steps.terminated[nearest(points, points, 2)[1][:, 1]] != steps.terminated).sum()
        )

    if len(set(steps.terminated)) == 2:
        with_action = beside(steps.starts, _FAR * steps.actions)
        if surprises(steps.arrivals) < 2 * surprises(with_action):
            return steps.terminated[nearest(steps.arrivals, ends, 1)[1][:, 0]]
    return np.ones(len(ends), bool)


def _remembered(steps: Steps, space: Any) -> tuple[np.ndarray, ...]:
    """Steps whose start recurs, as :meth:`Table.overruled_by` takes them."""
    visits = Counter(map(hashable, steps.arrivals.repeat(steps.counts, 0)))
    recurs = np.array([visits[hashable(start)] > 1 for start in steps.starts]) | (steps.counts > 1)
    here, (there, shares) = space.locate(steps.starts)[0], space.locate(steps.arrivals)
    # A move that is small beside the grid would be distorted by rounding its start.
    clear = (here[:, :, None] != there[:, None]).all((1, 2))
    trusted = recurs & (clear | (steps.starts == steps.arrivals).all(1))
    each = np.flatnonzero(trusted).repeat(here.shape[1])
    own = steps.at(each)
    pairs = own.actions * len(space) + here[trusted].ravel()
    return pairs, own.counts, own.rewards, there[each], ~own.terminated[:, None] * shares[each]
