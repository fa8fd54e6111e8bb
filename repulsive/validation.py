"""Checking users' arguments, and converting their arrays to tensors."""

import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from repulsive.metadata import ColumnNames


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise unless ``value`` is an integer of at least ``minimum``."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> None:
    """Raise unless ``value`` is a finite positive number, or an array of them."""
    values = np.asarray(value)
    is_finite = values.dtype.kind in "iuf" and np.isfinite(values).all()
    if not is_finite or (values < 0 if or_zero else values <= 0).any():
        expected = "zero or positive" if or_zero else "positive"
        raise ValueError(f"{name} must be finite and {expected}; got {value!r}")


def check_finite(name: str, tensor: Tensor) -> None:
    is_floating = tensor.is_floating_point() and tensor.numel()
    if is_floating and not all(map(math.isfinite, tensor.detach().aminmax())):
        position = tuple((~tensor.isfinite()).nonzero()[0].tolist())
        raise ValueError(
            f"{name} holds NaN, infinity or a number too large for {tensor.dtype}, at {position}"
        )


def get_member_value(name: str, setting: Any, index: int, member_count: int) -> float:
    """A member's value of a setting that is one number, or one number for each member."""
    if isinstance(setting, Real) or np.ndim(setting) == 0:
        return float(setting)
    if len(setting) != member_count:
        raise ValueError(f"{name} has {len(setting)} values, but there are {member_count} members")
    return float(setting[index])


def convert_array(name: str, values: Any) -> Tensor:
    """Any array of numbers as a tensor. A tensor keeps its autograd history."""
    if isinstance(values, Dataset | DataLoader | Iterator):
        raise TypeError(
            f"{name} must be an array, not a {type(values).__name__}. "
            "For batches, loop over them and call Trainer.step"
        )
    if not isinstance(values, Tensor):
        if np.ma.is_masked(values):
            position = tuple(np.argwhere(values.mask)[0].tolist())
            raise ValueError(f"{name} has a masked value at {position}; drop or fill those rows")
        try:  # Nullable and mixed data frames arrive as objects.
            array = np.asarray(values)
            dtype = np.dtype(float) if array.dtype.kind in "OUS" else array.dtype
            values = torch.from_numpy(np.require(array, dtype.newbyteorder("="), ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must hold only numbers, as one array with rows of one shape: {error}"
            ) from error
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):  # Few operations take them.
        return values.double() if (values.long() < 0).any() else values.long()
    return values


def convert_finite(name: str, values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """``values`` as a detached finite tensor, in ``dtype`` if one is given."""
    tensor = convert_array(name, values).detach()
    tensor = tensor.to(dtype or tensor.dtype)
    check_finite(name, tensor)
    return tensor


def convert_weights(weights: Any, member_count: int, row_count: int) -> Tensor:
    """``(rows,)`` or ``(members, rows)``, in float64, with a maximum of 1 or 0 for each member."""
    weights = convert_finite("weights", weights).cpu().double()
    if weights.shape not in ((row_count,), (member_count, row_count)):
        raise ValueError(
            f"weights must have shape ({row_count},) or ({member_count}, {row_count}); "
            f"got {tuple(weights.shape)}"
        )
    if (weights < 0).any():
        raise ValueError(f"weights must not be negative; got {weights.min().item()}")
    largest = weights.amax(-1, keepdim=True)
    return weights / largest.where(largest > 0, 1)


def get_column_names(table: Any) -> ColumnNames:
    """Those of a data frame, or None for anything else."""
    return [str(label) for label in table.columns] if hasattr(table, "columns") else None


def reorder_columns(
    name: str, values: Tensor, actual: ColumnNames, expected: ColumnNames
) -> Tensor:
    """``values``, whose last axis has the ``actual`` columns, in the ``expected`` order."""
    if actual is None or expected is None or actual == expected:
        return values
    if sorted(actual) == sorted(expected) and len(set(actual)) == len(actual):
        return values[..., [actual.index(column) for column in expected]]
    if [str(index) for index in range(len(actual))] in (actual, expected):  # Default names.
        return values
    raise ValueError(f"{name} has the columns {actual}, but the training data had {expected}")
