"""A model for real-valued worlds in which chance plays a part: average the nearest steps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from repulsive.agents.planning import Table

_MOST_AVERAGED, _MOST_MOVES, _MOST_JUDGED = 256, 16, 1000
_FEWEST_JUDGED = 12
_CLEAR_FOR_REWARDS, _CLEAR_FOR_MOVES = 2, 3.5  # In standard errors.
_UNKNOWN_BEYOND = 0.5  # In encoded units, in which a grid spans 4.


class Steps(NamedTuple):
    """Columns of distinct steps, with flat encoded observations, and how often each was seen."""

    starts: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    arrivals: np.ndarray
    terminated: np.ndarray
    counts: np.ndarray

    def at(self, places: np.ndarray) -> "Steps":
        return Steps(*(column[places] for column in self))

    def outcomes(self) -> np.ndarray:
        """The reward, the ending and the move."""
        return np.column_stack([self.rewards, self.terminated, self.arrivals - self.starts])


def is_random(steps: Steps) -> bool:
    """Whether one start had two outcomes, or many neighbours predict clearly better than few."""
    if len(np.unique(np.column_stack([steps.starts, steps.actions]), axis=0)) < len(steps.starts):
        return True
    _, where, visits = np.unique(steps.starts, axis=0, return_inverse=True, return_counts=True)
    seen_once = (visits[where.ravel()] == 1) & (steps.counts == 1)
    for action in np.unique(steps.actions):
        own = steps.at(seen_once & (steps.actions == action))
        # Walls and goals are edges that look like a little noise, so they need more evidence.
        if _gain_of_averaging(own)[1:].max() > _CLEAR_FOR_MOVES:
            return True
        for alike in own.at(own.terminated), own.at(~own.terminated):
            if _gain_of_averaging(alike)[0] > _CLEAR_FOR_REWARDS:
                return True
    return False


def _gain_of_averaging(steps: Steps) -> np.ndarray:
    """For each outcome: by how many standard errors many neighbours predict it better than one."""
    if len(steps.starts) < _FEWEST_JUDGED:
        return np.zeros(2)
    errors = _left_out_errors(steps, np.array([1, 2, min(len(steps.starts) // 2, 32)]))
    # Two neighbours also beat one on a smooth curve, but only on noise do many beat two.
    return _in_standard_errors(errors[:, 0] - errors[:, 2]) * (
        errors[:, 1].mean(0) > errors[:, 2].mean(0)
    )


def averaged(steps: Steps, space: Any, actions: int, exploring: bool) -> Table:
    """Each pair does what the nearest steps with its action did. The far is imagined to pay."""
    points, steps = space.points.reshape(len(space), -1), steps.at(_every_visit(steps))
    hope = (np.ptp(steps.rewards) or abs(steps.rewards[0]) or 1) * (1 if exploring else -1)
    rewards, *moves = zip(*_each_action(steps, points, space, actions, hope), strict=True)
    return Table(np.stack(rewards), *map(np.concatenate, moves))


def _each_action(
    steps: Steps, points: np.ndarray, space: Any, actions: int, hope: float
) -> Iterator[Table]:
    for action in range(actions):
        own = steps.at(steps.actions == action)
        if not len(own.starts):  # It is imagined to end the episode, richly or poorly.
            yield Table(np.full(len(points), 1e3 * hope), *np.zeros((3, 0), int))
            continue
        for_pay, for_moves = _enough_neighbours(own)
        distances, near = nearest(own.starts, points, for_pay)
        unknown = (distances[:, 0] / _UNKNOWN_BEYOND).clip(max=1) ** 2
        rewards = own.rewards[near].mean(1) + max(hope, 0) * unknown
        goes_on = 1 - own.terminated[near].mean(1)
        moved = own.at(~own.terminated | own.terminated.all())
        near = nearest(moved.starts, points, min(for_moves, _MOST_MOVES, len(moved.starts)))[1]
        ends = points[:, None] + (moved.arrivals - moved.starts)[near]
        successors, shares = space.locate(ends.reshape(near.size, -1))
        states = np.arange(len(points)).repeat(shares.size // len(points))
        chances = goes_on[states] * shares.ravel() / near.shape[1]
        yield Table(rewards, action * len(points) + states, successors.ravel(), chances)


def _enough_neighbours(steps: Steps) -> tuple[int, int]:
    """For pay and endings, and for moves: the most that predict about as well as any number."""
    if len(steps.starts) < 3:
        return len(steps.starts), len(steps.starts)
    most = min(len(steps.starts) - 1, _MOST_AVERAGED)
    counts = np.unique(np.geomspace(1, most, 12).round().astype(int))
    errors = _left_out_errors(steps, counts)
    best = np.take_along_axis(errors, errors.mean(0).argmin(0)[None, None], 1)
    enough = np.where(_in_standard_errors(errors - best) > 1, 1, counts[:, None]).max(0)
    return int(enough[:2].min()), int(enough[2:].min())


def _left_out_errors(steps: Steps, counts: np.ndarray) -> np.ndarray:
    """Squared errors of predicting steps from their neighbours, ``(steps, counts, outcomes)``."""
    judged = np.arange(0, len(steps.starts), 1 + len(steps.starts) // _MOST_JUDGED)
    others = nearest(steps.starts, steps.starts[judged], counts.max() + 1)[1]
    # Among equal starts, a step need not come first in its own list.
    others = np.take_along_axis(others, (others == judged[:, None]).argsort(1, kind="stable"), 1)
    outcomes = steps.outcomes()
    gaps = (outcomes[others] - outcomes[judged, None]).cumsum(1)[:, counts - 1] / counts[:, None]
    rounding = 1e-5 * np.append(np.abs(outcomes[:, :2]).max(0), np.ones(outcomes.shape[1] - 2))
    return np.where(abs(gaps) > rounding, gaps, 0) ** 2


def _in_standard_errors(values: np.ndarray) -> np.ndarray:
    """Their mean along the first axis."""
    return values.mean(0) * len(values) ** 0.5 / (values.std(0, ddof=1) + 1e-300)


def _every_visit(steps: Steps) -> np.ndarray:
    """Places in a scrambled order, so that a cut among equal starts favours no outcome."""
    return np.random.default_rng(0).permutation(np.arange(len(steps.counts)).repeat(steps.counts))


def nearest(starts: np.ndarray, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances and the places of the nearest starts, each ``(points, count)``."""
    from scipy.spatial import KDTree  # Slow to import, and needed only here.

    return KDTree(starts).query(points, range(1, count + 1))
