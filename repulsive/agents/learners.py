"""Ways to learn a reward or transition function. Each run is one member of one fit."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from repulsive.ensemble import Ensemble
from repulsive.methods import Method, Repulsive, WithoutIdleWarning
from repulsive.models import build_fourier_mlp, mlp
from repulsive.sampling import FromPool
from repulsive.training import cosine, fit


class Lesson(NamedTuple):
    """What each run has seen, and where it needs answers.

    Attributes:
        x: Inputs, ``(runs, rows, ...)``, padded with real rows.
        y: Targets, ``(runs, rows, outputs)``.
        weights: ``(runs, rows)``; 0 on padding.
        queries: ``(runs, queries, ...)``.
        unknown: ``(runs, queries)``; 0 where the answer is certain to have been seen.
    """

    x: Tensor
    y: Tensor
    weights: Tensor
    queries: Tensor
    unknown: Tensor

    @classmethod
    def of(
        cls, rows: Sequence[Sequence[np.ndarray]], queries: Any, unknown: Any = None
    ) -> "Lesson":
        """From each run's ``(x, y, weights)``, however many rows they have."""
        places = np.arange(max(len(x) for x, _, _ in rows))
        x, y, weights = (
            torch.as_tensor(np.stack([own[places % len(own)] for own in column]))
            for column in zip(*rows, strict=True)
        )
        real = torch.as_tensor(np.stack([places < len(own[0]) for own in rows]))
        asked = torch.as_tensor(np.asarray(queries), dtype=torch.float32)
        asked = asked.expand(len(x), *asked.shape[1:])
        open_ = torch.ones(asked.shape[:2]) if unknown is None else torch.as_tensor(unknown)
        return cls(x.float(), y.double(), weights * real, asked, open_)


@dataclass
class Learner:
    """One plain network for each run, trained a little further after every episode.

    Args:
        make: Makes the network. By default, an MLP of the right size.
        steps: Optimiser steps after each episode.
        lr: The peak learning rate. It falls to zero along a cosine.
        batch_size: Rows in each step.
        replay: True declares that the code of ``make``'s network is pure, as in :func:`fit`.

    Attributes:
        ensemble: The latest networks, one member for each run.
    """

    make: Callable[[], nn.Module] | None = None
    _: KW_ONLY
    steps: int = 300
    lr: float = 1e-2
    batch_size: int = 128
    replay: bool | None = None
    ensemble: Ensemble | None = field(default=None, init=False, repr=False)

    def answer(self, lesson: Lesson, seed: int, exploring: bool) -> np.ndarray:
        """The learnt function at the lesson's queries, ``(runs, queries, outputs)``."""
        centre, scale = units(lesson)
        self.ensemble = self._fit(lesson, (lesson.y - centre) / scale, seed, start=self.ensemble)
        return (centre + scale * self.ensemble(lesson.queries, per_member=True)).numpy()

    def maker(self, name: str = "ensemble") -> Callable[[], nn.Module]:
        inputs, outputs = self.sizes
        return self.make or (lambda: mlp(inputs, outputs))

    def _fit(
        self, lesson: Lesson, y: Tensor, seed: int, method: Any = None, start: Any = None
    ) -> Ensemble:
        self.sizes = lesson.x.shape[-1], y.shape[-1]
        make = start or self.maker()
        # Some episodes' repulsion may be idle, and no user can act on that.
        return fit(
            make, lesson.x, y, WithoutIdleWarning(method), members=len(y), steps=self.steps,
            seed=seed, lr=cosine(self.lr, self.steps), batch_size=self.batch_size,
            weights=lesson.weights, per_member=True, replay=self.replay, progress=False,
        )  # fmt: skip


@dataclass(kw_only=True)
class Sampled(Learner):
    """A fresh network after every episode.

    Args:
        make: Makes the network. By default, an MLP of the right size.
        steps: Optimiser steps after each episode.
        lr: The peak learning rate. It falls to zero along a cosine.
        batch_size: Rows in each step.
        replay: True declares that the code of ``make``'s network is pure, as in :func:`fit`.
        method: Given the previous episode's networks and a pool of the inputs that the planner
            asks about, returns the method to train with. None gives plain networks.
        rescale: Divide the targets by their range. The paper does not.
    """

    method: Callable[[Ensemble, FromPool], Method] | None = None
    rescale: bool = False

    def answer(self, lesson: Lesson, seed: int, exploring: bool) -> np.ndarray:
        centre, scale = units(lesson) if self.rescale else (torch.zeros(()), torch.ones(()))
        y, method = (lesson.y - centre) / scale, None
        if self.method and exploring:
            method = self.method(self.ensemble or self._fit(lesson, y, seed + 1), _pool(lesson))
        self.ensemble = self._fit(lesson, y, seed, method)
        return (centre + scale * self.ensemble(lesson.queries, per_member=True)).numpy()


@dataclass(kw_only=True)
class Optimistic(Learner):
    """A plain network ``g``, plus the size of a repelled network's disagreement with it.

    The repelled network is ``g + h``. A fresh ``h`` learns 0 at the data and is pushed away from
    0 elsewhere, and the agent plans on ``g + |h|``.

    Args:
        make: Makes both ``g`` and ``h``. By default, MLPs of the right size.
        steps: Optimiser steps of each network after each episode.
        lr: The peak learning rate. It falls to zero along a cosine.
        batch_size: Rows in each step.
        replay: True declares that the code of ``make``'s network is pure, as in :func:`fit`.
        bandwidth: How far ``h`` is pushed from 0, and so the size of the bonus, as a share of the
            range of the rewards seen.
        strength: How hard ``h`` is pushed. The higher it is, the more data a region needs to
            count as known. It is Equation 1's weight times the rows, over the bandwidth squared.
        frequency: How narrow a gap between data can earn a bonus: about ``3 / frequency``
            in the states' standardised units.
        method: Another way to train ``h``, such as ``RandomizedPrior()``.
    """

    bandwidth: float = 0.5
    strength: float = 1.5
    frequency: float = 1.5
    method: Method | None = None

    def answer(self, lesson: Lesson, seed: int, exploring: bool) -> np.ndarray:
        plain = super().answer(lesson, seed, exploring)
        if not exploring:
            return plain
        # A pool that leaves out all that was seen cannot fight the data, so it may push hard.
        rows = lesson.weights.sum(1).where(lesson.unknown.all(1), 1)
        # h works in units of sigma, so that its training does not depend on the bonus's size.
        method = self.method or Repulsive(
            lambda points: points.new_zeros(len(points), 1),
            _pool(lesson),
            n_points=16,
            weight=(self.strength / rows).numpy(),
            bandwidth=1.0,
            redraw=True,
        )
        make = self.make or (lambda: build_fourier_mlp(lesson.x.shape[-1], self.frequency))
        gap = self._fit(lesson, 0 * lesson.y, seed + 1, method, make)(
            lesson.queries, per_member=True
        )
        return plain + (self.bandwidth * units(lesson)[1] * gap.abs().clamp(max=3)).numpy()


def units(lesson: Lesson) -> tuple[Tensor, Tensor]:
    """The middle and the range of each run's targets; for constant ones, their size or 1."""
    least, most = lesson.y.aminmax(dim=1, keepdim=True)
    size = most.abs().where(most != 0, 1)
    return (least + most) / 2, (most - least).where(most - least > 1e-6 * size * (most != 0), size)


def _pool(lesson: Lesson) -> FromPool:
    everything_known = lesson.unknown.sum(1, keepdim=True) == 0
    return FromPool(lesson.queries, lesson.unknown + everything_known, per_member=True)


def beside(*parts: np.ndarray) -> np.ndarray:
    """The parts' rows, flattened and joined."""
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def distinct(x: np.ndarray, y: np.ndarray, counts: Any = 1, once: bool = True) -> tuple[Any, ...]:
    """The distinct rows of ``(x, y)``, and their weights: their summed counts, or at most 1."""
    _, first, where = np.unique(beside(x, y), axis=0, return_index=True, return_inverse=True)
    weights = np.bincount(where.ravel(), np.broadcast_to(counts, len(x)))
    return x[first], beside(y)[first], np.sign(weights) if once else weights
