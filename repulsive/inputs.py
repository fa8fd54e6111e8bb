"""From users' data to the tensors that a plain loop would give the network."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from repulsive.engine.member import get_first_parameter
from repulsive.engine.rng import use_constant_samples
from repulsive.engine.trees import (
    Tree,
    call_module,
    count_rows,
    format_shapes,
    list_tensors,
    map_tensors,
)
from repulsive.metadata import ColumnNames, InputSpec
from repulsive.validation import check_finite, convert_array, get_column_names, reorder_columns

_MAX_TRIAL_ROWS = 64


def convert_tree(name: str, values: Any, row_axes: int = 1, columns: ColumnNames = None) -> Tree:
    """A tensor; a dict of them, from a mapping; or a tuple of them, from a tuple of arrays.

    Args:
        name: The argument's name, for error messages.
        values: The user's data.
        row_axes: 1 for ``(rows, ...)``, and 2 for ``(members, rows, ...)``.
        columns: The order in which to read a data frame.
    """
    is_tuple = isinstance(values, tuple) and any(
        isinstance(v, Tensor | np.ndarray) and v.ndim for v in values
    )
    if not (is_tuple or isinstance(values, Mapping)):
        tensor = convert_array(name, values)
        if _is_concrete(tensor):
            check_finite(name, tensor)
        if tensor.ndim < row_axes:
            raise ValueError(f"{name} has no rows; its shape is {tuple(tensor.shape)}")
        return reorder_columns(name, tensor, get_column_names(values), columns)
    keys = range(len(values)) if is_tuple else sorted(values)
    tensors = {key: convert_array(f"{name}[{key!r}]", values[key]) for key in keys}
    shapes = [tensor.shape[:row_axes] for tensor in tensors.values()]
    if not shapes or any(shape != shapes[0] or len(shape) < row_axes for shape in shapes):
        raise ValueError(
            f"{name} must hold tensors with the same rows; got {format_shapes(tensors)}"
        )
    for key, tensor in tensors.items():
        if _is_concrete(tensor) and tensor.is_floating_point():  # Attention masks hold -inf.
            check_finite(f"{name}[{key!r}]", tensor.clamp(min=0))
    return tuple(tensors.values()) if is_tuple else tensors


def cast_floats(name: str, tree: Tree, like: Tensor) -> Tree:
    """On the device of ``like``, and with floating tensors in its dtype."""

    def cast(tensor: Tensor) -> Tensor:
        result = tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
        if result.dtype != tensor.dtype and _is_concrete(tensor):
            check_finite(name, result if tensor is tree else result.clamp(min=0))
        return result

    return map_tensors(cast, tree)


def cast_inputs(
    x: Tree,
    network: nn.Module,
    row_axes: int,
    specs: list[InputSpec],
    make: Callable[[], nn.Module] | None = None,
) -> Tree:
    """``x`` as the network takes it. A single floating tensor of ``(rows,)`` is one column.

    A single integer tensor is converted as it was in training, which ``specs`` describe. Before
    that, it is converted only if a network from ``make`` raises on integers.
    """
    like = get_first_parameter(network)
    if not isinstance(x, Tensor):
        return cast_floats("x", x, like)
    if not x.is_floating_point():
        dtype = (
            getattr(torch, specs[0].dtype)
            if specs
            else _infer_dtype(make() if make else network, x[0] if row_axes > 1 else x)
        )
        if not dtype.is_floating_point:
            return x.to(like.device, torch.long if dtype == torch.long else x.dtype)
        x = x.to(torch.promote_types(like.dtype, torch.float32))
    return cast_floats("x", x.unsqueeze(-1) if x.ndim == row_axes else x, like)


def describe_inputs(x: Tree, row_axes: int = 1) -> list[InputSpec]:
    items = (
        [(None, x)] if isinstance(x, Tensor) else x.items() if isinstance(x, dict) else enumerate(x)
    )
    return [
        InputSpec(key, list(t.shape[row_axes:]), str(t.dtype).removeprefix("torch."))
        for key, t in items
    ]


def format_specs(specs: list[InputSpec]) -> str:
    """For an error message."""
    keys = ["" if spec.key is None else f"{spec.key!r} of " for spec in specs]
    shapes = [", ".join(map(str, ["rows", *spec.row_shape])) for spec in specs]
    return ", ".join(f"{key}shape ({shape})" for key, shape in zip(keys, shapes, strict=True))


def is_transformed(tensor: Tensor) -> bool:
    """Whether forward-mode autograd or a ``torch.func`` transform is tracking it."""
    return (
        torch.func.debug_unwrap(tensor) is not tensor
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def _is_concrete(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not is_transformed(tensor)


def _infer_dtype(network: nn.Module, rows: Tensor) -> torch.dtype:
    """The first dtype in which the network takes integer rows: theirs, int64, or its own."""
    like, rows = get_first_parameter(network), rows[:_MAX_TRIAL_ROWS]
    for dtype in dict.fromkeys([rows.dtype, torch.long, like.dtype]):
        x = rows.unsqueeze(-1) if dtype.is_floating_point and rows.ndim == 1 else rows
        with suppress(Exception), use_constant_samples([]):
            outputs = call_module(network, x.to(like.device, dtype))
            if not list_tensors(outputs) or count_rows(outputs) == len(rows):
                return dtype
    return rows.dtype  # The real call will raise the network's own error.
