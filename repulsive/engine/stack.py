"""Members' tensors with a leading member axis, and one module that runs on all of them."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from repulsive.engine.fingerprint import Fingerprint, Snapshot
from repulsive.engine.plain import FallbackError


class TensorStack:
    """Moves the members' tensors into stacks. Each becomes a view, so its module stays current.

    Args:
        members: For each member, its tensors in the same order.
        transposed: The ids of those of the first member's matrices to store column by column.
    """

    def __init__(self, members: Sequence[list[Tensor]], transposed: Collection[int] = ()) -> None:
        self.members, self.tensors = members, []
        for column in zip(*members, strict=True):
            with torch.no_grad():
                is_transposed = id(column[0]) in transposed
                stack = (
                    torch.stack([t.mT for t in column]).mT if is_transposed else torch.stack(column)
                )
            self.tensors.append(stack)
            for tensor, view in zip(column, stack, strict=True):
                # A storage of its own, so that saving one member does not write all of them.
                tensor.data = torch.from_dlpack(view) if view.is_cpu else view

    def select_members(self, members: slice) -> list[Tensor]:
        """Leaves for autograd, which share the stacks' memory."""
        pairs = zip(self.tensors, self.members[0], strict=True)
        return [stack[members].data.requires_grad_(own.requires_grad) for stack, own in pairs]

    def unstack(self) -> None:
        """Give every tensor contiguous memory of its own."""
        for tensor in (tensor for own in self.members for tensor in own):
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


class Template:
    """A private copy of one member's modules, which computes with any member's tensors."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        self.roots, self.tensors = fingerprint.copy_roots(), fingerprint.tensors
        own = Fingerprint(self.roots, self.tensors)
        positions = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self.slots = [(owner, key, positions[id(owner[key])]) for owner, key, _ in own.slots]
        self.snapshot = Snapshot([own])

    @contextmanager
    def use_tensors(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Substitute ``tensors``, and raise a FallbackError if the modules change meanwhile."""
        try:
            for owner, key, index in self.slots:
                owner[key] = tensors[index]
            yield
            is_intact = all(owner[key] is tensors[index] for owner, key, index in self.slots)
        finally:
            for owner, key, index in self.slots:
                owner[key] = self.tensors[index]
        if not (is_intact and self.snapshot.is_current()):
            raise FallbackError("a step assigns an attribute of the network or of the error")


class BatchingRules(TorchFunctionMode):
    """Replaces the functions that ``vmap`` computes wrongly or slowly, and lists all calls."""

    _lock: ClassVar = threading.Lock()
    _active_count: ClassVar = 0

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append(func)
        return _RULES.get(func, func)(*args, **(kwargs or {}))

    def __enter__(self) -> Any:
        self._count_active(1)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._count_active(-1)

    @classmethod
    def _count_active(cls, change: int) -> None:
        """Meanwhile ``vmap`` does not warn when it loops over an operator, such as attention."""
        with cls._lock, suppress(AttributeError):
            cls._active_count += change
            torch._C._functorch._set_vmap_fallback_warning_enabled(not cls._active_count)  # type: ignore[attr-defined]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The rule of ``vmap`` would multiply the bias by 1, in the backward pass too."""
    product = functional.linear(input, weight)
    return product if bias is None else product + bias.to(product.dtype)


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """The rule of ``vmap`` applies ``padding_idx`` to the first member only."""
    if options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]:
        raise NotImplementedError("an embedding has max_norm, scale_grad_by_freq or sparse")
    vectors = functional.embedding(input, weight)
    if padding_idx is None:
        return vectors
    return vectors.where((input != padding_idx % len(weight))[..., None], vectors.detach())


def _gaussian_nll_loss(
    mean: Tensor, target: Tensor, variance: Any, full: bool, eps: float, reduction: str
) -> Tensor:
    """PyTorch's branches on the sign of the variance. Here a negative one gives NaN."""
    variance = torch.as_tensor(variance).to(mean)
    variance = variance[..., None] if variance.shape == mean.shape[:-1] else variance
    clamped = variance + (variance.clamp(min=eps) - variance).detach()
    clamped = clamped.where(variance >= 0, torch.nan)
    losses = (clamped.log() + (mean - target) ** 2 / clamped + full * math.log(2 * math.pi)) / 2
    return losses if reduction == "none" else getattr(losses, reduction)()


def _refuse(feature: str) -> Callable[..., Any]:
    def raise_error(*_: Any, **__: Any) -> None:
        raise NotImplementedError(f"the step uses {feature}")

    return raise_error


_RULES: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    functional.gaussian_nll_loss: _gaussian_nll_loss,
    functional.embedding_bag: _refuse("embedding_bag"),
    Tensor.requires_grad.__get__: _refuse("requires_grad, which vmap hides"),  # type: ignore[attr-defined]
}
