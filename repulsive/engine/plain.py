"""The interface of a training step, and the plain loop that defines its result."""

import copy
import signal
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Generator, Tensor

from repulsive.engine.batches import Batch
from repulsive.engine.member import Member, list_mutable_tensors
from repulsive.engine.objective import Objective
from repulsive.engine.optimizers import MemberOptimizer, list_parameters
from repulsive.engine.trees import list_tensors

type Restore = Callable[[], None]

_INTERRUPT_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGALRM")]


class FallbackError(Exception):
    """A step cannot run on its path. The message is the reason."""


class Step(Protocol):
    """One optimiser step of some members, in two phases, so that the first can be undone."""

    optimizers: Sequence[MemberOptimizer]
    constants: list[Tensor]  # The penalties' tensors, which only the step itself can modify.

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Set the parameters' ``grad``. Returns the terms of the loss, ``(terms, members)``."""

    def update(self, lr: float | None) -> None:
        """Apply the gradients."""

    def create_checkpoint(self, others: Sequence[Tensor] = ()) -> Restore:
        """Returns a function that undoes :meth:`compute_gradients`, and restores ``others``."""


class PlainStep:
    """Each member in turn, on its own module and with its own optimiser.

    Args:
        members: The members.
        optimizers: One for each.
        objective: Their loss.
        use_generator: Returns a context in which draws come from a member's generator.
        joint_signatures: Of the batches whose rows can share a call with the penalties' points.
    """

    def __init__(
        self,
        members: Sequence[Member],
        optimizers: Sequence[MemberOptimizer],
        objective: Objective,
        use_generator: Callable[[Generator], AbstractContextManager],
        joint_signatures: Collection[str],
    ) -> None:
        self.joint_signatures = joint_signatures
        self.members, self.optimizers = members, optimizers
        self.objective, self.use_generator = objective, use_generator
        self.constants = list_tensors([p.tensors for member in members for p in member.penalties])
        self.pending: list[tuple[int, Batch, Tensor]] = []  # A member's index, batch and loss.

    def compute_gradients(self, batch: Batch) -> Tensor:
        self.pending, terms = [], []
        for index, (member, optimizer) in enumerate(
            zip(self.members, self.optimizers, strict=True)
        ):
            if not batch.row_counts[index]:
                terms.append(batch.rows.weights.new_zeros(1 + len(member.penalties)))
                continue
            optimizer.add_unfrozen_parameters()
            with self.use_generator(member.generator):
                terms.append(self._backpropagate(index, batch))
            self.pending.append((index, batch, terms[-1]))
        return torch.stack(terms, 1)

    def update(self, lr: float | None) -> None:
        pending, self.pending = self.pending, []
        for index, batch, terms in pending:
            self.optimizers[index].set_lr(lr)
            self.optimizers[index].step(terms, partial(self._reevaluate, index, batch))

    def create_checkpoint(self, others: Sequence[Tensor] = ()) -> Restore:
        tensors = [tensor for member in self.members for tensor in list_mutable_tensors(member)]
        iterative = [optimizer for optimizer in self.optimizers if optimizer.is_iterative]
        tensors += [p for optimizer in iterative for p in list_parameters(optimizer.inner)]
        states = [
            (optimizer.inner, copy.deepcopy(optimizer.inner.state_dict()))
            for optimizer in iterative
        ]
        restore_tensors = create_checkpoint(
            [*tensors, *others], [m.generator for m in self.members]
        )

        def restore() -> None:
            restore_tensors()
            for optimizer, state in states:
                optimizer.load_state_dict(state)

        return restore

    def _backpropagate(self, index: int, batch: Batch) -> Tensor:
        member = self.members[index]
        for parameter in list_parameters(self.optimizers[index].inner):
            parameter.grad = None
        tensors = batch.merge_redrawn([penalty.tensors for penalty in member.penalties], index)
        rows = batch.get_member_rows(index)
        joint = batch.signature in self.joint_signatures
        terms = self.objective.compute_terms(member, batch, rows, tensors, joint)
        terms.sum().backward()
        return terms.detach()

    def _reevaluate(self, index: int, batch: Batch) -> Tensor:
        with self.use_generator(self.members[index].generator):
            return self._backpropagate(index, batch).sum()


def create_checkpoint(tensors: Iterable[Tensor], generators: Iterable[Generator] = ()) -> Restore:
    """Returns a function that restores the present values and states."""
    values = [(tensor.detach(), tensor.detach().clone()) for tensor in tensors]
    states = [(generator, generator.get_state()) for generator in generators]

    def restore() -> None:
        for tensor, value in values:
            tensor.copy_(value)
        for generator, state in states:
            generator.set_state(state)

    return restore


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Run the handler of an interrupting signal after the block, unless a second signal arrives."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # Only it runs handlers.
    handlers: dict[int, Any] = {s: signal.getsignal(s) for s in _INTERRUPT_SIGNALS if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}

    def receive(number: int, frame: Any) -> None:
        if number in received:
            received.remove(number)
            handlers[number](number, frame)
        else:
            received.append(number)

    try:
        for number in handlers:
            signal.signal(number, receive)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            handlers[number](number, None)


def are_close(
    actual: Sequence[Tensor | None],
    expected: Sequence[Tensor | None],
    eps: float = 0,
    power: float = 0.5,
) -> bool:
    """Whether they agree to a ``power`` of their dtype's precision, or of a larger ``eps``."""
    if [tensor is None for tensor in actual] != [tensor is None for tensor in expected]:
        return False
    pairs = [
        (a, b) for a, b in zip(actual, expected, strict=True) if a is not None and b is not None
    ]
    unequal = [(a, b) for a, b in pairs if not a.equal(b)]
    if not all(a.shape == b.shape and b.is_floating_point() for a, b in unequal):
        return False
    norms = (float(b.norm().nan_to_num(0, 0)) for _, b in pairs if b.is_floating_point())
    largest_norm = max(norms) if unequal else 0
    for a, b in unequal:
        precision = max(eps, torch.finfo(b.dtype).eps)
        # A gradient that should be 0, like a bias's before BatchNorm, is only rounding error.
        noise = min(100 * precision, 0.01) * largest_norm
        if not (a - b).norm() <= precision**power * b.norm() + noise:
            return False
    return True


def summarize_error(error: Exception) -> str:
    """Its first sentence."""
    return str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
