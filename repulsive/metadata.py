"""What an ensemble records about its training."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor

type ColumnNames = list[str] | None


@dataclass(frozen=True)
class History:
    """Both terms of the loss before each step, each ``(members, steps)``.

    Attributes:
        error: The weighted error on that step's rows.
        penalty: All penalties, with their weights: for repulsion, lambda times the similarity.
    """

    error: Tensor
    penalty: Tensor


class TrainingPath(NamedTuple):
    """How the members were trained. Every path gives the plain loop's result, up to rounding.

    Dropout masks have the same distribution on every path, but not always the same values.

    Attributes:
        name: ``"plain"``: each member on its own module. ``"batched"``: Python ran once a step
            for many members. ``"replayed"``: a recorded step's kernels ran without Python.
        reason: Why that path, and not a faster one.
    """

    name: str
    reason: str


class InputSpec(NamedTuple):
    """One input tensor. ``key`` is a keyword, a position, or None for a single tensor."""

    key: str | int | None
    row_shape: list[int]
    dtype: str


@dataclass(frozen=True)
class TrainingMetadata:
    """What further training, input conversion and loading need.

    Attributes:
        seeds: The seed with which each member was made.
        step_count: The steps taken, over all fits.
        eval_layers: For each member, the layers that trained in eval mode.
        columns: The column names of ``x``.
        target_columns: Those of ``y``.
        inputs: The tensors of ``x``, as the network or the backbone took them.
        features: The tensors that the backbone gave, if there is one.
    """

    seeds: list[int] = field(default_factory=list)
    step_count: int = 0
    eval_layers: list[list[str]] = field(default_factory=list)
    columns: ColumnNames = None
    target_columns: ColumnNames = None
    inputs: list[InputSpec] = field(default_factory=list)
    features: list[InputSpec] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, which JSON can hold."""
        specs = {name: list(map(list, getattr(self, name))) for name in ("inputs", "features")}
        return asdict(self) | specs

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        specs = {
            name: [InputSpec(*spec) for spec in values[name]] for name in ("inputs", "features")
        }
        return cls(**dict(values, **specs))
