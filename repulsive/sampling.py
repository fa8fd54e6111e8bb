"""Where to repel, and how to draw the bandwidth."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from repulsive.engine.member import Member
from repulsive.engine.trees import (
    Tree,
    count_rows,
    format_shapes,
    index_tensors,
    list_tensors,
    map_tensors,
)
from repulsive.inputs import convert_tree
from repulsive.metadata import ColumnNames
from repulsive.validation import check_positive, convert_finite, get_column_names, reorder_columns

type Sampler = Callable[[int], Tree]


class Points(Protocol):
    """A source of repulsive points."""

    def sampler(self, member: Member) -> Sampler:
        """A function that draws any number of points, each like a row of ``member.x``."""


class NearData:
    """Training inputs plus Gaussian noise, as in the paper's 1D experiment.

    With a backbone, it perturbs the features. Of structured inputs, it perturbs the floating ones.

    Args:
        std: The noise's standard deviation, in the units of ``x``: one number, or one a column.
    """

    def __init__(self, std: Any) -> None:
        check_positive("NearData's std", std, or_zero=True)
        self.std = _ColumnValues("NearData", std)

    def sampler(self, member: Member) -> Sampler:
        x, rng = member.x, member.rng
        continuous = [tensor for tensor in list_tensors(x) if tensor.is_floating_point()]
        if not continuous:
            raise ValueError(
                f"NearData needs continuous inputs, but x has {format_shapes(x)}; use FromPool"
            )
        stds = {id(tensor): self.std.expand_to_row(tensor, member.columns) for tensor in continuous}
        sample_rows = _create_index_sampler(member.weights, rng)

        def sample(count: int) -> Tree:
            noises = {
                id(t): rng.standard_normal((count, *t.shape[1:]), np.float32) for t in continuous
            }
            rows = sample_rows(count)

            def perturb(tensor: Tensor) -> Tensor:
                if id(tensor) not in noises:
                    return tensor[rows]
                return tensor[rows] + stds[id(tensor)] * torch.from_numpy(noises[id(tensor)]).to(
                    tensor
                )

            return map_tensors(perturb, x)

        return sample


class InBox:
    """Points drawn uniformly from a box: of inputs or, with a backbone, of features.

    Args:
        low: The lower corner: one number, or one a column.
        high: The upper corner.
    """

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = _ColumnValues("InBox", low), _ColumnValues("InBox", high)
        if (self.low.values > self.high.reorder(self.low.columns)).any():
            raise ValueError(f"InBox needs low <= high; got {low} and {high}")

    def sampler(self, member: Member) -> Sampler:
        x, rng = member.x, member.rng
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise ValueError(
                f"InBox needs one continuous input, but x has {format_shapes(x)}; use FromPool"
            )
        low, high = (corner.expand_to_row(x, member.columns) for corner in (self.low, self.high))
        return lambda count: low.lerp(
            high, torch.as_tensor(rng.random((count, *x.shape[1:]))).to(x)
        )


class FromPool:
    """Points drawn with replacement from a given set, such as unlabelled inputs or legal frames.

    Args:
        pool: The candidates, ``(points, ...)``, in the same structure as ``x``. With
            ``per_member``, ``(members, points, ...)``.
        weights: How likely each candidate is, ``(points,)`` or ``(members, points)``.
        per_member: Whether each member has a pool of its own.
    """

    def __init__(self, pool: Any, weights: Any = None, *, per_member: bool = False) -> None:
        self.pool = map_tensors(torch.detach, convert_tree("the pool", pool, 1 + per_member))
        self.columns, self.per_member = get_column_names(pool), per_member
        size = list_tensors(self.pool)[0].shape[per_member]
        if not size:
            raise ValueError(f"the pool has no points; got {format_shapes(self.pool)}")
        self.weights = convert_finite(
            "the pool's weights", np.ones(size) if weights is None else weights
        )
        is_valid = (self.weights >= 0).all() and (self.weights > 0).any(-1).all()
        if self.weights.shape[-1:] != (size,) or not is_valid:
            raise ValueError(f"the pool needs {size} weights, none negative and not all zero")

    def sampler(self, member: Member) -> Sampler:
        if self not in member.cache:
            member.cache[self] = member.encode("the pool", self.pool, self.columns, self.per_member)
        pool, weights = member.cache[self], self.weights
        pool = _select_member("the pool", pool, member) if self.per_member else pool
        weights = (
            _select_member("the pool's weights", weights, member) if weights.ndim == 2 else weights
        )
        sample_rows = _create_index_sampler(weights, member.rng)
        return lambda count: index_tensors(pool, sample_rows(count))


@dataclass(frozen=True)
class FromFunction:
    """Points from a user's function of their count."""

    function: Callable[[int], Any]

    def sampler(self, member: Member) -> Sampler:
        def sample(count: int) -> Tree:
            name, drawn = "the sampler's output", self.function(count)
            points = map_tensors(torch.detach, convert_tree(name, drawn))
            if count_rows(points) != count:
                raise ValueError(
                    f"the sampler must return {count} rows; got {format_shapes(points)}"
                )
            return member.encode(name, points, get_column_names(drawn))

        return sample


@dataclass(frozen=True)
class Uniform:
    """A bandwidth drawn once for each member, uniformly between two bounds.

    Args:
        low: The smallest bandwidth, above 0.
        high: The largest.
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        check_positive("a bandwidth's bounds", (self.low, self.high))
        if self.low > self.high:
            raise ValueError(f"a bandwidth's bounds need low <= high; got {self}")

    def draw(self, rng: np.random.Generator) -> float:
        return rng.uniform(self.low, self.high)


class LogUniform(Uniform):
    """A bandwidth drawn once for each member, with its logarithm uniform: the paper's choice.

    Args:
        low: The smallest bandwidth, above 0.
        high: The largest.
    """

    def draw(self, rng: np.random.Generator) -> float:
        return self.low * (self.high / self.low) ** rng.random()


class _ColumnValues:
    """One number, or one for each column: by position, or by name as in ``frame.std()``."""

    def __init__(self, owner: str, values: Any) -> None:
        self.owner, self.values = owner, convert_finite(f"{owner}'s setting", values)
        self.columns = [str(label) for label in values.index] if hasattr(values, "loc") else None

    def reorder(self, columns: ColumnNames) -> Tensor:
        return reorder_columns(self.owner, self.values, self.columns, columns)

    def expand_to_row(self, x: Tensor, columns: ColumnNames) -> Tensor:
        try:
            return self.reorder(columns).to(x).expand(x.shape[1:])
        except RuntimeError as error:
            raise ValueError(
                f"{self.owner} was given shape {tuple(self.values.shape)}, "
                f"but the rows of x have shape {tuple(x.shape[1:])}"
            ) from error


def _select_member(name: str, values: Tree, member: Member) -> Tree:
    if count_rows(values) != member.count:
        raise ValueError(f"{name} must start with {member.count} members; got {count_rows(values)}")
    return index_tensors(values, member.index)


def _create_index_sampler(weights: Tensor, rng: np.random.Generator) -> Callable[[int], Tensor]:
    """Weights that are all 0, as a member's may be in a Trainer's batch, count as equal."""
    bounds = (weights if weights.any() else weights + 1).cpu().double().numpy().cumsum()
    return lambda count: torch.from_numpy(
        bounds.searchsorted(rng.random(count) * bounds[-1], "right")
    )
