"""One run's latest steps, and the units that they suggest."""

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from repulsive.agents.protocol import Step

Columns = dict[str, np.ndarray]
_FARTHEST = 6
_FEWEST_RECENT = 128


class Units(NamedTuple):
    """What makes observations and returns about 1 in size, whatever they were measured in."""

    centre: np.ndarray
    scale: np.ndarray
    mean_return: float
    return_range: float

    def standardised(self, observations: np.ndarray) -> np.ndarray:
        rows = (observations - self.centre) / self.scale
        return rows.clip(-_FARTHEST, _FARTHEST, out=rows).astype(np.float32, copy=False)


@dataclass
class Memory:
    """At most ``capacity`` steps, in order. When it is full, the oldest quarter is forgotten."""

    capacity: int

    def __post_init__(self) -> None:
        self.steps = {}
        self.units: Units

    @property
    def steps(self) -> Columns:
        return {name: column[: self.count] for name, column in self.columns.items()}

    @steps.setter
    def steps(self, columns: Columns) -> None:
        self.columns, self.surveyed = columns, 0
        self.count = self.room = len(columns.get("action", ()))

    def add(self, step: Step) -> None:
        """Keep a step whose observations are flat arrays, and whose action counts from 0."""
        pair = zlib.crc32(step.observation.tobytes(), step.action)
        if self.count == self.room:
            self._make_room(step._asdict() | {"pair": pair})
        for column, value in zip(self.columns.values(), (*step, pair), strict=True):
            column[self.count] = value
        self.count += 1

    def survey(self, discount: float, final: bool = False) -> None:
        """Bring the units and the chances up to date, so seldom that a step's cost is constant."""
        steps, self.final = self.steps, final
        if self.surveyed and not final and not self._has_news(steps["reward"][self.surveyed :]):
            return
        self.surveyed, self.rewards = self.count, (steps["reward"].min(), steps["reward"].max())
        # The first observation is a centre that never drifts, and leaves a background at 0.
        centre = self.units.centre if hasattr(self, "units") else steps["observation"][0].copy()
        self.units = Units(centre, _scale(steps, centre), *_return_units(steps, discount))
        # As in Algorithm 1, the data are a set: each pair of state and action counts once.
        _, pairs, tries = np.unique(steps["pair"], return_inverse=True, return_counts=True)
        self.chances = (1 / tries[pairs]).cumsum()

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The places of some steps. Until the final survey, every fourth is a recent one."""
        draws = rng.random(count)
        places = self.chances.searchsorted(draws * self.chances[-1])
        if not self.final:
            recent = min(max(self.count - self.surveyed, _FEWEST_RECENT), self.count)
            places[::4] = self.count - 1 - (draws[::4] * recent).astype(int)
        return places

    def stretches(self, firsts: np.ndarray, length: int) -> Columns:
        """``length`` steps from each place on, and the ``length + 1`` standardised states.

        ``real`` is false where a stretch has run past the end of its episode.
        """
        places = np.minimum(firsts[:, None] + np.arange(length), self.count - 1)
        steps = {name: self.columns[name][places] for name in ("action", "reward", "terminated")}
        numbers = self.columns["number"][places]
        unbroken = numbers == numbers[:, :1] + np.arange(length)
        states = [self.columns["observation"][firsts, None], self.columns["arrival"][places]]
        return steps | {
            "place": places,
            "real": np.logical_and.accumulate(unbroken, 1),
            "states": self.units.standardised(np.concatenate(states, 1)),
        }

    def _has_news(self, rewards: np.ndarray) -> bool:
        least, most = self.rewards
        beyond = max(least - rewards.min(initial=least), rewards.max(initial=most) - most)
        return len(rewards) > self.surveyed / 16 or beyond > (most - least) / 2

    def _make_room(self, example: dict[str, Any]) -> None:
        if self.count >= self.capacity:
            self.steps = {
                name: own[-(self.capacity * 3 // 4) :] for name, own in self.steps.items()
            }
        room = min(max(2 * self.count, 64), self.capacity)
        columns = {
            name: np.zeros((room, *np.shape(value)), np.asarray(value).dtype)
            for name, value in example.items()
        }
        for name, column in self.steps.items():
            columns[name][: self.count] = column
        self.columns, self.room = columns, room


def _scale(steps: Columns, centre: np.ndarray) -> np.ndarray:
    """By the range, since the standard deviation would make a rarely lit pixel huge."""
    starts, arrivals = steps["observation"], steps["arrival"]
    least = np.min([centre, starts.min(0), arrivals.min(0)], 0)
    most = np.max([centre, starts.max(0), arrivals.max(0)], 0)
    # A column that has never changed will count as far out, whenever it does.
    return np.where(most > least, (most - least) / 4, 1e-20)


def _return_units(steps: Columns, discount: float) -> tuple[float, float]:
    """The mean and range of the returns from each step on. After a cut, the mean is assumed."""
    count = len(steps["reward"])
    unbroken = np.append(steps["reward"], 0)  # Becomes the returns of one long episode.
    for span in 2 ** np.arange(count.bit_length()):
        unbroken[:-span] += discount**span * unbroken[span:]
    ends = np.append(np.flatnonzero(steps["number"][1:] == 1), count - 1)
    last = ends.repeat(np.diff(ends, prepend=-1))
    decay = discount ** (last + 1 - np.arange(count))
    earned, rest = unbroken[:-1] - decay * unbroken[last + 1], decay * ~steps["terminated"][last]
    mean = earned.mean() / (1 - rest.mean())
    spread = np.ptp(earned + rest * mean)
    return mean, spread if spread > 1e-6 * abs(mean) else abs(mean) or 1.0
