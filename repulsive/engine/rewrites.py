"""Recorded calls, restated as kernels that compute the same results faster."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

from repulsive.engine.convolutions import is_narrow, rewrite_as_products
from repulsive.engine.passes import Call, aten, create_copy, create_product

_MIN_BERNOULLI_SIZE = 500  # Below this, four calls cost more than they save.
_TENSOR_OVERLOADS = {
    op.Scalar: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div, aten.ge)
}


def rewrite_calls(calls: Iterable[Call]) -> list[Call]:
    rewritten = (_REWRITES.get(call.operator.name(), lambda own: [own])(call) for call in calls)
    return [_convert_scalars(call) for group in rewritten for call in group]


def _convert_scalars(call: Call) -> Call:
    """A kernel would otherwise wrap each number in a tensor at each call."""
    operator = _TENSOR_OVERLOADS.get(call.operator) or call.operator
    like = call.arguments.get("self")
    is_floating = isinstance(like, Tensor) and like.is_floating_point()
    names = {a.name for a in operator._schema.arguments if isinstance(a.type, torch.TensorType)}
    tensors = {
        name: like.new_tensor(value) if is_floating else torch.tensor(value)  # type: ignore[union-attr]
        for name, value in call.arguments.items()
        if name in names and isinstance(value, int | float)
    }
    return Call(operator, call.arguments | tensors, call.results)


def _rewrite_clone(call: Call) -> Iterator[Call]:
    source = call.arguments["self"]
    yield create_copy(call.results[0], source) if isinstance(source, Tensor) else call


def _rewrite_relu(call: Call) -> Iterator[Call]:
    yield Call(aten.clamp_min.default, call.arguments | {"min": 0}, call.results)


def _rewrite_mean(call: Call) -> Iterator[Call]:
    values, (mean,) = call.arguments["self"], call.results
    if mean.dtype not in (torch.float32, torch.float64) or not mean.numel():
        yield call
    elif values.numel() == mean.numel():
        yield create_copy(mean.view(values.shape), values)
    else:
        yield Call(aten.sum.dim_IntList, call.arguments, [mean])
        yield Call(aten.div_.Tensor, {"self": mean, "other": values.numel() // mean.numel()}, [])


def _rewrite_foreach_add(call: Call) -> Iterator[Call]:
    for tensor in call.arguments["self"]:
        yield Call(aten.add_.Tensor, {"self": tensor, "other": call.arguments["scalar"]}, [])


def _rewrite_product(call: Call) -> Iterator[Call]:
    matrices = call.results[0], call.arguments["self"], call.arguments["mat2"]
    yield create_product(*(matrix if matrix.ndim == 3 else matrix[None] for matrix in matrices))


def _rewrite_addmm(call: Call) -> Iterator[Call]:
    (result,), (bias, left, right, *factors) = call.results, call.arguments.values()
    if factors:
        yield call
    else:
        yield create_product(result[None], left[None], right[None])
        yield Call(aten.add_.Tensor, {"self": result, "other": bias}, [])


def _rewrite_convolution(call: Call) -> Iterable[Call]:
    return rewrite_as_products(call) if is_narrow(call.arguments) else [call]


def _rewrite_select_backward(call: Call) -> Iterator[Call]:
    gradient, _, axis, index = call.arguments.values()
    yield Call(aten.zero_.default, {"self": call.results[0]}, [])
    yield create_copy(call.results[0].select(axis, index), gradient)


def _rewrite_max_pool(call: Call) -> Iterator[Call]:
    """Pooling is vectorised only with the channels last, so make every image a channel."""
    operator, arguments, results = call
    if arguments["self"].ndim != 4 or not arguments["self"].is_contiguous():
        yield call
        return
    images, *pooled = (t.view(1, -1, *t.shape[2:]) for t in (arguments["self"], *results))
    source, *targets = (t.to(memory_format=torch.channels_last) for t in (images, *pooled))
    yield create_copy(source, images)
    yield Call(operator, arguments | {"self": source}, targets)
    yield from map(create_copy, pooled, targets)


def _rewrite_bernoulli(call: Call) -> Iterator[Call]:
    """The same samples from integer bits. PyTorch's kernel branches on each, at twice the time."""
    (mask,), generator = call.results, call.arguments.get("generator")
    if mask.numel() < _MIN_BERNOULLI_SIZE or not _does_bernoulli_compare_doubles():
        yield call
        return
    bits, threshold = torch.empty_like(mask, dtype=torch.long), call.arguments.get("p", 0.5) * 2**53
    full_range = {"from": -(2**63), "to": None, "generator": generator}
    yield Call(getattr(aten.random_, "from"), {"self": bits} | full_range, [])
    yield Call(aten.bitwise_and_.Tensor, {"self": bits, "other": 2**53 - 1}, [])
    yield Call(aten.lt_.Tensor, {"self": bits, "other": math.ceil(threshold)}, [])
    yield create_copy(mask, bits)


@cache
def _does_bernoulli_compare_doubles() -> bool:
    """On some processors PyTorch samples with MKL instead."""
    first, second = (torch.Generator().manual_seed(0) for _ in range(2))
    mask = torch.empty(_MIN_BERNOULLI_SIZE, device="cpu").bernoulli_(0.5, generator=first)
    doubles = torch.empty_like(mask, dtype=torch.float64).uniform_(generator=second)
    return mask.bool().equal(doubles < 0.5)


# By name, since some of these operators are private.
_REWRITES: dict[str, Callable[[Call], Iterable[Call]]] = {
    "aten::clone": _rewrite_clone,
    "aten::_to_copy": _rewrite_clone,
    "aten::empty_like": lambda _: [],
    "aten::new_empty_strided": lambda _: [],
    "aten::relu": _rewrite_relu,
    "aten::mean.dim": _rewrite_mean,
    "aten::_foreach_add_.Scalar": _rewrite_foreach_add,
    "aten::bmm": _rewrite_product,
    "aten::mm": _rewrite_product,
    "aten::addmm": _rewrite_addmm,
    "aten::select_backward": _rewrite_select_backward,
    "aten::max_pool2d_with_indices": _rewrite_max_pool,
    "aten::bernoulli.p": _rewrite_bernoulli,
    "aten::bernoulli_.float": _rewrite_bernoulli,
    "aten::convolution": _rewrite_convolution,
    "aten::convolution_backward": _rewrite_convolution,
}
