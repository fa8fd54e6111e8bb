"""Record the kernels of a pure step once, and then run them without its Python.

With small networks, a step spends most of its time in modules, ``vmap`` and autograd, which make
the same decisions every time.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from repulsive.engine.batches import Batch
from repulsive.engine.convolutions import use_channels_last
from repulsive.engine.executors import compile_calls
from repulsive.engine.optimizers import FusedAdam, list_parameters
from repulsive.engine.passes import Call, MemoryPool, fold_constants, reuse_memory
from repulsive.engine.plain import (
    FallbackError,
    Restore,
    Step,
    are_close,
    create_checkpoint,
    summarize_error,
)
from repulsive.engine.rewrites import rewrite_calls
from repulsive.engine.rng import Arguments, Operator, intercept_operators
from repulsive.engine.trees import list_tensors, map_tensors

_WITHOUT_EFFECT = {"aten::_unsafe_view", "aten::unsafe_split.Tensor", "aten::promote_types"}


class Recording:
    """A function that reads and writes fixed tensors, as a list of kernels.

    The constructor has the effect of one call. If it raises a FallbackError, it has none.

    Args:
        function: Returns its output tensors.
        restore: Undoes the side effects of ``function``.
        constants: Tensors that nothing but ``function`` modifies.
        pool: Scratch memory, shared with recordings that never run at the same time.

    Attributes:
        outputs: Each call of ``replay`` writes into these tensors.
    """

    def __init__(
        self,
        function: Callable[[], list[Any]],
        restore: Restore,
        constants: Sequence[Tensor] = (),
        pool: MemoryPool | None = None,
    ) -> None:
        calls: list[Call] = []
        try:
            with intercept_operators(lambda *call: _record_call(calls, *call)):
                self.outputs = function()
            outputs = list_tensors(self.outputs)
            expected = [tensor.clone() for tensor in outputs]
            calls = use_channels_last(fold_constants(calls, constants), outputs)
            calls = reuse_memory(calls, outputs, MemoryPool() if pool is None else pool)
            self.replay = compile_calls(rewrite_calls(calls))
            restore()
            _invalidate_results(calls)
            self.replay()
            # Rewritten kernels sum in another order, and ReLU and pooling amplify that.
            if not are_close(outputs, expected, power=0.25):
                raise FallbackError("the replay differs from the recorded step")
        except Exception as error:
            restore()
            raise FallbackError(
                f"the step cannot be replayed ({summarize_error(error)})"
            ) from error


@dataclass
class CachedStep:
    """The recordings for one signature of batch, and the tensors that they read."""

    batch: Batch
    gradients: Recording
    update: Callable[[], None] | None = None


class ReplayedStep:
    """Replays a plain or batched step, for batches that are reused or have a listed signature."""

    def __init__(self, inner: Step, signatures: Collection[str], pool: MemoryPool) -> None:
        self.inner, self.signatures, self.pool = inner, signatures, pool
        self.constants = inner.constants
        self.optimizers, self.create_checkpoint = inner.optimizers, inner.create_checkpoint
        (self.optimizer,) = inner.optimizers
        self.parameters = list_parameters(self.optimizer.inner)
        self.cache: dict[str, CachedStep] = {}
        self.current: CachedStep | None = None

    def compute_gradients(self, batch: Batch) -> Tensor:
        self.current = cached = self.cache.get(batch.signature)
        if cached:
            cached.batch.copy_from(batch)
            cached.gradients.replay()
        elif batch.is_reused or batch.signature in self.signatures:
            self.current = cached = self.cache[batch.signature] = self._record_gradients(batch)
        else:
            return self.inner.compute_gradients(batch)
        return cached.gradients.outputs[0]

    def update(self, lr: float | None) -> None:
        cached, optimizer = self.current, self.optimizer.inner
        self.optimizer.set_lr(lr)
        if cached and cached.update:
            return cached.update()
        if cached:
            for parameter, gradient in zip(
                self.parameters, cached.gradients.outputs[1:], strict=True
            ):
                parameter.grad = gradient
            if isinstance(optimizer, FusedAdam):  # PyTorch's optimisers count steps in Python.
                with suppress(FallbackError):
                    cached.update = self._record_update(optimizer).replay
                    return None
        return optimizer.step()

    def _record_gradients(self, batch: Batch) -> CachedStep:
        rows = batch.rows if batch.is_reused else map_tensors(_clone_contiguous, batch.rows)
        batch = replace(batch, rows=rows, redrawn=map_tensors(_clone_contiguous, batch.redrawn))

        def compute() -> list[Tensor | None]:
            return [self.inner.compute_gradients(batch), *(p.grad for p in self.parameters)]

        # A forward pass may also modify parameters, as when it clamps them.
        restore = self.create_checkpoint(self.parameters)
        compute()  # Fills caches, which the recording must not include.
        try:
            for parameter in self.parameters:  # At a minimum, gradients are only rounding error.
                parameter.detach().mul_(0.95)
            recording = Recording(
                compute, self.create_checkpoint(self.parameters), self.constants, self.pool
            )
        finally:
            restore()
        recording.replay()
        return CachedStep(batch, recording)

    def _record_update(self, optimizer: FusedAdam) -> Recording:
        for parameter in self.parameters:
            if parameter.grad is not None:
                optimizer.get_kernel_arguments(parameter)
        state = list_tensors([self.parameters, list(optimizer.state.values())])

        def update() -> list[Tensor]:
            optimizer.step()
            return [parameter.detach() for parameter in self.parameters]

        return Recording(update, create_checkpoint(state), pool=self.pool)


def reads_values(operator: Operator, arguments: Arguments) -> bool:
    """Whether Python, or the shape of a result, depends on the values in a tensor."""
    if operator.name() == "aten::index.Tensor":
        return any(t is not None and t.dtype == torch.bool for t in arguments["indices"])
    return any(
        tag.name in ("data_dependent_output", "dynamic_output_shape") for tag in operator.tags
    )


def _record_call(calls: list[Call], operator: Operator, arguments: Arguments) -> Any:
    if operator.name() == "aten::lift_fresh":
        operator = torch.ops.aten.clone.default  # The step may modify this constant in place.
    if reads_values(operator, arguments):
        raise FallbackError(f"Python reads a tensor's values, through {operator.name()}")
    result = operator(**arguments)
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    if is_view or operator.name() in _WITHOUT_EFFECT:
        return result  # Views of fixed memory stay valid.
    results = list(result) if isinstance(result, tuple) else [result]
    if not all(
        r is None or (isinstance(r, Tensor) and r.layout == torch.strided and not r.is_complex())
        for r in results
    ):
        raise FallbackError(f"{operator.name()} does not return dense real tensors")
    # Aliases keep the present shapes, whatever is reshaped in place later.
    calls.append(Call(operator, arguments, results).map_tensors(Tensor.detach))
    return result


def _invalidate_results(calls: list[Call]) -> None:
    """So that a kernel that fails to write cannot pass on what the recorded run left."""
    for call in calls:
        for result in () if call.operator._schema.is_mutable else call.results:
            if result is not None and result.is_floating_point():
                result.fill_(torch.nan)


def _clone_contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
