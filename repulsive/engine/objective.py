"""One member's loss: its weighted error and its penalties. Every path runs this code."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from repulsive.engine.batches import Batch, Rows
from repulsive.engine.member import ErrorFunction, Member, NamedTensors, Penalty
from repulsive.engine.trees import (
    Tree,
    call_module,
    concatenate_tensors,
    count_rows,
    flatten_rows,
    format_shapes,
    list_tensors,
    split_rows,
)
from repulsive.losses import squared_error

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_INPUT_ERRORS = RuntimeError, IndexError, TypeError
_BROADCAST_MESSAGE = (
    "error broadcasts every output against every target. The outputs have shape {} and y has {}: "
    "squeeze both or neither"
)


class TargetFormat(NamedTuple):
    """The row shape and the dtype in which the error function takes ``y``."""

    row_shape: torch.Size
    dtype: torch.dtype

    def convert(self, y: Tensor) -> Tensor:
        return y.to(self.dtype).reshape(-1, *self.row_shape)


class Objective:
    """Computes the loss, and validates the network and the error on each new shape of row."""

    def __init__(self) -> None:
        self._valid_inputs: set[Hashable] = set()
        self._target_formats: dict[Hashable, TargetFormat] = {}

    def compute_terms(
        self, member: Member, batch: Batch, rows: Rows, tensors: list[NamedTensors], joint: bool
    ) -> Tensor:
        """The error and each penalty, as one tensor.

        Args:
            member: Holds the network, the error function and the penalties' formulas.
            batch: The batch that ``rows`` are from.
            rows: This member's rows.
            tensors: Each penalty's tensors.
            joint: Pass the rows and the penalties' points through the network in one call.
        """
        device_type = rows.weights.device.type
        with (
            torch.autocast(device_type, batch.autocast_dtype, cache_enabled=False)
            if batch.autocast_dtype
            else nullcontext()
        ):
            points = [own["points"] for own in tensors if "points" in own]
            at_rows, *at_points = self._evaluate(member.network, rows.x, points, joint)
            terms = [self._compute_error(member.error, at_rows, rows, batch.is_weighted)]
            named = member.network.named_parameters() if tensors else ()
            parameters: dict[str, Tensor] = {
                name: p for name, p in named if name in member.penalized_names
            }
            for penalty, own in zip(member.penalties, tensors, strict=True):
                outputs = at_points.pop(0) if "points" in own else at_rows
                terms.append(_compute_penalty(penalty, own, outputs, parameters))
        return torch.stack(terms)

    def _evaluate(self, network: nn.Module, x: Tree, points: list[Tree], joint: bool) -> list[Tree]:
        if not points:
            return [self._call(network, x)]
        if not joint:
            return _evaluate_separately(network, partial(self._call, network), x, points)
        outputs = call_module(network, concatenate_tensors([x, *points]), copy=False)
        return split_rows(outputs, [count_rows(part) for part in (x, *points)])

    def _call(self, network: nn.Module, x: Tree) -> Tree:
        key = (
            *(x if isinstance(x, dict) else ()),
            *((t.shape[1:], t.dtype) for t in list_tensors(x)),
        )
        try:
            outputs = call_module(network, x)
        except _INPUT_ERRORS as error:
            if key in self._valid_inputs or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"the network cannot take x with {format_shapes(x)}: {error}"
            ) from error
        self._valid_inputs.add(key)
        return outputs

    def _compute_error(
        self, error: ErrorFunction, outputs: Tree, rows: Rows, is_weighted: bool
    ) -> Tensor:
        y, tensors = rows.y, list_tensors(outputs)
        if error is squared_error:
            errors = _compute_squared_error(outputs, y, rows.weights.dtype)
        elif not (tensors and isinstance(y, Tensor)):
            errors = error(outputs, y)
        elif (
            key := (tensors[0].shape[1:], y.shape[1:], y.dtype, len(y) > 1)
        ) in self._target_formats:
            errors = error(outputs, self._target_formats[key].convert(y))
        else:
            self._target_formats[key], errors = _select_target_format(error, outputs, y)
        if errors.ndim == 0 and not is_weighted:
            return errors
        if errors.shape[:1] != rows.weights.shape:
            raise ValueError(
                "error must return one value for each row (reduction='none'), or, without weights "
                f"or a bootstrap, a scalar; got shape {tuple(errors.shape)}"
            )
        return (rows.weights * (errors.flatten(1).mean(-1) if errors.ndim > 1 else errors)).sum()


def _compute_penalty(
    penalty: Penalty, tensors: NamedTensors, outputs: Tree, parameters: dict[str, Tensor]
) -> Tensor:
    arguments = dict(tensors)
    value = penalty.formula(arguments, outputs, parameters)
    if not isinstance(value, Tensor) or value.ndim:
        actual = format_shapes(value) if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"a penalty's formula must return a scalar tensor; got {actual}")
    if names := [name for name in arguments if arguments[name] is not tensors.get(name)]:
        raise TypeError(f"a penalty's formula assigned tensors[{names[0]!r}]; update it in place")
    return value


def _compute_squared_error(outputs: Tree, y: Tree, dtype: torch.dtype) -> Tensor:
    if not isinstance(outputs, Tensor) or not isinstance(y, Tensor):
        raise TypeError(
            f"the default error takes two tensors, but the network returns {type(outputs).__name__}"
            f" and y is {type(y).__name__}. Pass error=, a function of the outputs and y"
        )
    flat_outputs, flat_y = flatten_rows(outputs), flatten_rows(y)
    if flat_outputs.shape != flat_y.shape:
        hint = ". For class labels, pass error=torch.nn.functional.cross_entropy"
        raise ValueError(
            f"the network's output has shape {tuple(outputs.shape)}, but those rows of y "
            f"have shape {tuple(y.shape)}{hint if flat_y.shape[1] == 1 else ''}"
        )
    return squared_error(flat_outputs, flat_y if y.is_floating_point() else flat_y.to(dtype))


def _select_target_format(
    error: ErrorFunction, outputs: Tree, y: Tensor
) -> tuple[TargetFormat, Tensor]:
    """The first format that ``error`` takes with the least broadcasting, and the errors.

    Integers are converted only if ``error`` raises on them. A single target for a single output
    is tried in the output's shape first, and then in its own.
    """
    tensors = list_tensors(outputs)
    is_single = tensors[0].numel() == y.numel() == len(y)
    shapes = [tensors[0].shape[1:], y.shape[1:]] if is_single else [y.shape[1:]]
    dtypes = [y.dtype] if y.is_floating_point() else [y.dtype, torch.long, tensors[0].dtype]
    input_size = max(tensor.numel() for tensor in (*tensors, y))
    trials, failures = [], []
    for target_format in dict.fromkeys(TargetFormat(*pair) for pair in product(shapes, dtypes)):
        try:
            with _ShapeRecorder() as recorder:
                errors = error(outputs, target_format.convert(y))
        except (*_INPUT_ERRORS, ValueError) as failure:
            failures.append(failure)
            continue
        size = max((shape.numel() for shape in recorder.shapes), default=0)
        if size <= input_size:
            return target_format, errors
        trials.append((size, target_format, errors, (len(y), len(y)) in recorder.shapes))
    if not trials:
        raise failures[0]
    _, target_format, errors, is_pairwise = min(trials, key=lambda trial: trial[0])
    # A ranking loss compares pairs of rows on purpose, and depends on the order of the targets.
    if is_single and is_pairwise and errors.any() and not y.equal(shifted := y.roll(1, 0)):
        shifted_errors = error(outputs, target_format.convert(shifted))
        if torch.isclose(errors.sum(), shifted_errors.sum(), atol=0):
            raise ValueError(_BROADCAST_MESSAGE.format(tuple(tensors[0].shape), tuple(y.shape)))
    return target_format, errors


class _ShapeRecorder(TorchFunctionMode):
    """Collects the shapes of all results. It raises where one of PyTorch's losses would warn."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: set[torch.Size] = set()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith("_loss"):
            shapes = [tuple(tensor.shape) for tensor in list_tensors(args)[:2]]
            row_count = math.prod(shapes[0])
            if row_count > 1 and set(shapes) == {(row_count,), (row_count, 1)}:
                raise ValueError(_BROADCAST_MESSAGE.format(*shapes))
        result = func(*args, **(kwargs or {}))
        self.shapes.update(tensor.shape for tensor in list_tensors(result))
        return result


def _evaluate_separately(
    network: nn.Module, call: Callable[[Tree], Tree], x: Tree, points: Sequence[Tree]
) -> list[Tree]:
    """The outputs at ``x``, and then at the ``points``, which update no buffer.

    BatchNorm normalises the points with the statistics of ``x``. Its running statistics lag behind
    training, and a member would use that lag to differ from the reference everywhere at once.
    """
    statistics: dict[nn.Module, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def normalize(layer: Any, inputs: tuple[Tensor], _: Tensor) -> Tensor | None:
        (values,), queue = inputs, statistics[layer]
        if layer.training:
            axes = [0, *range(2, values.ndim)]
            mean = values.mean(axes, keepdim=True)
            centered = values - mean
            variance = (centered * centered).mean(axes, keepdim=True)
            queue.append((mean, torch.rsqrt(variance + layer.eps)))
        if layer.training or not queue:
            return None
        queue.append(queue.pop(0))  # A layer may be called several times in one pass.
        mean, scale = queue[-1]
        scale = scale if layer.weight is None else scale * layer.weight.view_as(scale)
        return (values - mean) * scale + (0 if layer.bias is None else layer.bias.view_as(mean))

    layers = list(network.modules())
    norms = [layer for layer in layers if isinstance(layer, _BATCH_NORMS)]
    with ExitStack() as stack:
        for layer in norms:
            stack.enter_context(layer.register_forward_hook(normalize))
        outputs = [call(x)]
        for layer in norms:
            stack.callback(layer.train, layer.training)
            layer.eval()
        for owner in layers:
            for name, buffer in list(owner.named_buffers(recurse=False)):
                stack.callback(setattr, owner, name, buffer)
                setattr(owner, name, buffer.clone())
        return outputs + [call(part) for part in points]
