"""From a model of the environment to the value of every action."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Table(NamedTuple):
    """A finite decision process. Pair ``a * states + s`` is action ``a`` in state ``s``.

    Attributes:
        rewards: The expected reward, ``(actions, states)``.
        pairs: For each possible move, the pair that it starts from.
        successors: The state that it leads to.
        chances: Its probability. What a pair's chances lack to 1 is that of termination.
    """

    rewards: np.ndarray
    pairs: np.ndarray
    successors: np.ndarray
    chances: np.ndarray

    def overruled_by(self, seen: Sequence[np.ndarray]) -> "Table":
        """With some pairs replaced by the mean of what they were seen to do.

        ``seen`` has a row for each outcome: its pair, count, reward, successors and their chances.
        """
        pairs, counts, rewards, successors, chances = seen
        totals = np.bincount(pairs, counts, self.rewards.size)
        weights = counts / totals[pairs]
        paid = np.bincount(pairs, weights * rewards, len(totals))
        return Table(
            np.where(totals > 0, paid, self.rewards.ravel()).reshape(self.rewards.shape),
            np.concatenate([self.pairs, pairs.repeat(successors.shape[1])]),
            np.concatenate([self.successors, successors.ravel()]),
            np.append(self.chances * (totals[self.pairs] == 0), weights[:, None] * chances),
        )


def value_iteration(
    tables: Sequence[Table], discount: float, horizon: float = math.inf
) -> np.ndarray:
    """The optimal action values of equally sized processes, ``(tables, actions, states)``.

    They count ``horizon`` steps, or as many as it takes the discount to fall to 0.001.
    """
    from scipy.sparse import csr_array  # Slow to import, and needed only for planning.

    rewards = np.stack([table.rewards for table in tables], 1)
    states, total = rewards.shape[-1], rewards[0].size
    offsets = np.repeat(np.arange(0, total, states), [len(table.pairs) for table in tables])
    _, *columns = zip(*tables, strict=True)
    pairs, successors, chances = map(np.concatenate, columns)
    places = pairs // states * total + offsets + pairs % states, offsets + successors
    moves = csr_array((discount * chances, places), (rewards.size, total))
    values = gains = rewards.reshape(len(rewards), total)
    for step in range(int(min(horizon, math.log(1e-3) / math.log(discount))) - 1):
        before, values = values, (moves @ np.maximum.reduce(values)).reshape(gains.shape)
        values += gains
        if step % 16 == 15 and np.array_equal(values, before):
            break
    return values.reshape(rewards.shape).swapaxes(0, 1).copy()
