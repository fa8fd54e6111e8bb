"""A model of an environment whose states can be told apart, so that outcomes can be counted."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from repulsive.agents.learners import Learner, Lesson, beside
from repulsive.agents.planning import Table
from repulsive.agents.protocol import Step, Task
from repulsive.agents.states import ListedStates, NumberedStates
from repulsive.agents.tally import Tally

# In so small a world it costs little to try everything often enough to meet a rare outcome.
_FEW_PAIRS, _THOROUGH_TRIES = 40, 25


@dataclass
class CountedWorld:
    """The outcomes of each pair of state and action are counted, so they may be random.

    A pair that was never tried is imagined to pay a reward for ever. The agent plans again
    within an episode when it is about to repeat a pair that it had only imagined.

    Args:
        states: :class:`ListedStates`, or the states of a Discrete space.
        reward: Imagines those rewards, from rows of ``(state, one-hot action)``. With None they
            are all higher than any reward seen, as in R-max.
        reward_on_arrival: Give the reward network only a state. An untried pair is then
            imagined to reach a state that was never seen.
        recheck: The share of the episodes, from the start, in which a world that looks known
            and deterministic is tried again, since one try can miss a rare outcome. Unless it is
            0, a world of up to 40 pairs is tried until each pair has had 25 tries.
    """

    states: ListedStates | NumberedStates
    _: KW_ONLY
    reward: Learner | None = None
    reward_on_arrival: bool = False
    recheck: float = 0.25

    def begin(self, task: Task) -> None:
        self.tallies, self.rechecks_left = [Tally() for _ in task.rngs], 0.0

    def start(self, task: Task) -> None:
        self.task, self.pairs = task, int(task.actions.n) * len(self.states)
        self.rechecks_left += self.recheck * (task.episodes or 0)
        self.imagining = np.ones((len(task.rngs), self.pairs), bool)
        self.planned_as_imagined = self.imagining.copy()

    def observe(self, run: int, step: Step) -> None:
        pair = step.action * len(self.states) + self.states.number(step.observation)
        self.tallies[run].add(pair, self.states.number(step.arrival), step.terminated, step.reward)
        self.imagining[run, pair] = False

    def is_outdated(self, run: int, observation: Any, action: int) -> bool:
        pair = action * len(self.states) + self.states.number(observation)
        return bool(self.planned_as_imagined[run, pair] > self.imagining[run, pair])

    def dither(self, run: int) -> float:
        return 0

    def action_values(self, run: int, values: np.ndarray, observation: Any) -> np.ndarray:
        return values[:, self.states.number(observation)]

    def learn(self, seed: int, exploring: bool) -> None:
        self.exploring = exploring
        self.imagined = self._imagine(self.reward, seed) if self.reward and exploring else None
        self.imagining[:] = list(map(self._doubted, self.tallies, self.task.rngs))
        self.rechecks_left -= 1

    def table(self, run: int) -> Table:
        tally, imagined = self.tallies[run], self.imagining[run]
        self.planned_as_imagined[run], seen = imagined, tally.outcomes()
        weights, rewards = (
            seen.sampled(self.task.rngs[run]) if self.exploring else seen.best_guess()
        )
        chances = weights / np.bincount(seen.pairs, weights)[seen.pairs] * ~imagined[seen.pairs]
        guess = tally.beyond_all(self.exploring) if self.imagined is None else self.imagined[run]
        expected = np.bincount(seen.pairs, chances * rewards, self.pairs) + imagined * guess
        loops = np.flatnonzero(imagined)
        return Table(
            expected.reshape(-1, len(self.states)),
            np.concatenate([seen.pairs, loops]),
            np.concatenate([seen.arrivals, loops % len(self.states)]),
            np.concatenate([chances * (1 - seen.terminated), np.ones(len(loops))]),
        )

    def _doubted(self, tally: Tally, rng: np.random.Generator) -> np.ndarray:
        """The pairs to treat as untried in the next plan."""
        seen, draws = tally.outcomes(), rng.random(self.pairs)
        tries = np.bincount(seen.pairs, seen.counts, self.pairs)
        if self.exploring and seen.are_random():  # A few tries no longer settle what a pair does.
            return draws * tries**2 < 4
        known = tries.reshape(-1, len(self.states))[:, np.unique(seen.pairs % len(self.states))]
        is_early = self.rechecks_left > 1 or tries.sum() < self.recheck * (self.task.steps or 0)
        is_cheap = self.recheck and known.size <= _FEW_PAIRS and known.min() < _THOROUGH_TRIES
        return tries <= (known.min() if self.exploring and (is_early or is_cheap) else 0)

    def _imagine(self, learner: Learner, seed: int) -> list[np.ndarray]:
        queries = points = self.states.points
        if not self.reward_on_arrival:
            codes = np.eye(int(self.task.actions.n)).repeat(len(points), 0)
            queries = beside(np.concatenate([points] * int(self.task.actions.n)), codes)
        rows, unknown = [], np.ones((len(self.tallies), len(queries)))
        for run, tally in enumerate(self.tallies):
            known, means = tally.outcomes().mean_rewards(by_arrival=self.reward_on_arrival)
            rows.append((queries[known], means[:, None], np.ones(len(known))))
            unknown[run, known] = 0
        answers = learner.answer(Lesson.of(rows, [queries], unknown), seed, True)[..., 0]
        if not self.reward_on_arrival:
            return list(answers)
        return [
            rng.choice(answer[unseen > 0] if unseen.any() else answer, self.pairs)
            for answer, unseen, rng in zip(answers, unknown, self.task.rngs, strict=True)
        ]
