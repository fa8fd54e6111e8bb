"""The training loop of ``fit`` and ``Trainer``."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import islice, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from repulsive.engine.batched import BatchedStep, list_member_tensors
from repulsive.engine.batches import Batch, select_redrawn
from repulsive.engine.fingerprint import MEMORY_GETTERS, Snapshot
from repulsive.engine.member import Member, NamedTensors, get_first_parameter
from repulsive.engine.objective import Objective
from repulsive.engine.optimizers import MemberOptimizer, OptimizerConfig, find_optimizer_obstacle
from repulsive.engine.passes import MemoryPool
from repulsive.engine.plain import FallbackError, PlainStep, Step, defer_interrupts
from repulsive.engine.replay import ReplayedStep
from repulsive.engine.rng import (
    seed_global_generators,
    use_as_global_generator,
    use_member_generators,
)
from repulsive.engine.selection import ExecutionPlan, PathSelector
from repulsive.engine.stack import TensorStack
from repulsive.engine.trees import list_tensors
from repulsive.engine.workers import Workers

_ROUND_SECONDS = 0.2  # Bounds the wait after an interrupt. Results do not depend on it.
_MAX_REDRAWN_BYTES = 2**26
_UNREPLAYED_ROUND_STEPS = 16  # Fixed, since the global generators are seeded once a round.
_USES_BEFORE_RECORDING, _MAX_RECORDINGS = 3, 8


class DivergedError(ValueError, FloatingPointError):
    """A member's loss became infinite or grew without bound during training."""


class LoopOptions(NamedTuple):
    """``plain_reason``, if it is not empty, forces the plain path."""

    optimizer: OptimizerConfig
    replay: bool | None
    plain_reason: str
    seed: int
    is_streaming: bool


class Feed(NamedTuple):
    """The inputs of some steps, whose batches all have one signature.

    Attributes:
        first: Any such batch, of all members.
        batches: For each partition, its batch at each step.
        redraws: For each step, each penalty's redrawn tensors, if there are any.
    """

    first: Batch
    batches: list[Iterator[Batch]]
    redraws: Iterator[Sequence[NamedTensors]] | None


class Loop:
    """The members' optimisers, path and threads. After any exception, all are at the same step.

    Args:
        members: The members, in train mode and with their methods applied.
        options: How to train.
        batch: The first batch.
        lr: The first learning rate.
        saved: An earlier result of :meth:`state_dict`.

    Attributes:
        history: ``(capacity, terms + 1, members)``: each step's terms, and its total penalty.
    """

    def __init__(
        self,
        members: Sequence[Member],
        options: LoopOptions,
        batch: Batch,
        lr: float | None,
        saved: Any = None,
    ) -> None:
        self.members, self.options, self.objective = members, options, Objective()
        self.device, self.step_count = (
            batch.rows.weights.device,
            len(saved["history"]) if saved else 0,
        )
        shape = 0, 2 + len(members[0].penalties), len(members)
        history = saved["history"] if saved else batch.rows.weights.new_empty(shape)
        self.history = history.cpu().numpy().copy()
        self.use_counts: Counter[str] = Counter(saved["use_counts"] if saved else {})
        self.recorded_signatures: set[str] = set(saved["recorded"] if saved else ())
        self.step_seconds = _ROUND_SECONDS + 1
        with self._use_caller_context():
            states = saved["optimizers"] if saved else repeat(None)
            self.optimizers = [
                MemberOptimizer(member.network, options.optimizer, lr, state)
                for member, state in zip(members, states, strict=False)
            ]
            self.selector = PathSelector(members, self.objective, options.replay)
            obstacle = options.plain_reason or find_optimizer_obstacle(self.optimizers)
            obstacle = obstacle or _find_empty_member(batch)
            if saved and not obstacle:
                self.plan = self.selector.resume_plan(ExecutionPlan(**saved["plan"]), batch)
            else:
                self.plan = self.selector.select_plan(batch, obstacle)
        self.workers = Workers(self.plan, len(members), self.device.type == "cpu")
        self.stack: TensorStack | None = None
        self.inner_steps = self._create_inner_steps()
        self.steps = self._wrap_steps() if self.plan.is_replayed else self.inner_steps
        fingerprints, is_plain = self.selector.fingerprints, self.plan.name == "plain"
        self.snapshot = (
            None
            if is_plain
            else Snapshot(fingerprints, [*MEMORY_GETTERS, attrgetter("requires_grad")])
        )
        self.first_snapshot = None if is_plain else Snapshot(fingerprints[:1])

    def __getstate__(self) -> None:
        raise TypeError("a Trainer that has stepped cannot be copied: use its state_dict")

    def count_round_steps(self, feed: Feed) -> int:
        """How many steps :meth:`run_round` can take without losing interrupts or much memory."""
        max_steps: float = 1 if self.plan.is_replayed else _UNREPLAYED_ROUND_STEPS
        if self._can_skip_checkpoints(feed.first):
            max_steps = _ROUND_SECONDS / self.step_seconds
        tensors = [penalty.tensors for penalty in self.members[0].penalties if penalty.redraw]
        redrawn_bytes = len(self.members) * sum(tensor.nbytes for tensor in list_tensors(tensors))
        return max(1, int(min(max_steps, _MAX_REDRAWN_BYTES / (redrawn_bytes + 1))))

    def run_round(self, feed: Feed, rates: Sequence[float | None]) -> None:
        """Take a step at each learning rate."""
        start, first_step = time.perf_counter(), self.step_count
        redraws = list(islice(feed.redraws or repeat(()), len(rates)))
        if self.snapshot and (reason := _find_empty_member(feed.first)):
            self.demote(reason, to_plain=True)
        self._check_snapshot(self.snapshot)
        if self._can_skip_checkpoints(feed.first):
            self._replay_steps(feed, rates, redraws)
        else:
            with self._use_caller_context():
                for lr, redrawn in zip(rates, redraws, strict=True):
                    self._take_step(feed, lr, redrawn)
        self.step_seconds = (time.perf_counter() - start) / len(rates)
        is_finite = np.isfinite(self.history[first_step : self.step_count]).all(1)
        if not is_finite.all():
            step = is_finite.all(1).argmin()
            symptom = f"its loss is not finite at step {first_step + step}"
            self.check_health(torch.from_numpy(is_finite[step]), symptom)

    def check_health(self, is_healthy: Tensor, symptom: str) -> None:
        """Raise DivergedError for the first member that is not healthy."""
        if not is_healthy.all():
            advice = "Lower lr, or standardise x and y."
            if get_first_parameter(self.members[0].network).dtype == torch.float16:
                advice = "float16 has too small a range for most optimisers: use bfloat16."
            raise DivergedError(
                f"member {int(is_healthy.int().argmin())} diverged: {symptom}. {advice}"
            )

    def state_dict(self) -> dict[str, Any]:
        self._unstack_optimizers()
        return {
            "history": torch.tensor(self.history[: self.step_count]),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            # A replay rounds differently, so a resumed run must replay the same steps.
            "plan": asdict(self.plan),
            "use_counts": dict(self.use_counts),
            "recorded": sorted(self.recorded_signatures),
        }

    def close(self) -> None:
        """Stop the threads, and leave the members as ordinary modules."""
        self.workers.pool.shutdown()
        if self.stack:
            self.stack.unstack()
        for member in () if self.stack else self.members:
            member.network.zero_grad()

    def _replay_steps(self, feed: Feed, rates: Sequence[Any], redraws: Sequence[Any]) -> None:
        """Each partition takes all the steps, without waiting for the others."""
        terms = self._reserve_history(len(rates))

        def advance(index: int) -> None:
            step, own_terms = self.steps[index], terms[..., self.workers.partitions[index]]
            for position, (lr, redrawn) in enumerate(zip(rates, redraws, strict=True)):
                own_terms[position] = step.compute_gradients(
                    self._next_batch(feed, index, redrawn)
                ).numpy()
                step.update(lr)

        with defer_interrupts():
            self.workers.map_partitions(advance)
            self._commit_history(len(rates))

    def _take_step(self, feed: Feed, lr: float | None, redrawn: Sequence[NamedTensors]) -> None:
        """All gradients, which can be abandoned, and only then all updates."""
        batches = [self._next_batch(feed, index, redrawn) for index in range(len(self.steps))]
        self._check_snapshot(self.first_snapshot)  # A step may modify what the members share.
        while True:
            try:
                terms = self._compute_gradients(feed.first, batches, lr)
                break
            except FallbackError as error:
                if self.plan.is_batched:  # A bad batch must not cost the user the path.
                    self.selector.validate_batch(feed.first)
                self.demote(str(error))
        with defer_interrupts():
            self._map_steps(lambda index: self.steps[index].update(lr))
            self._reserve_history(1)[0] = torch.cat(terms, 1).cpu().numpy()
            self._commit_history(1)
            self._count_use(feed.first)

    def _check_snapshot(self, snapshot: Snapshot | None) -> None:
        if snapshot and not snapshot.is_current():
            self.demote("a member was modified during training", to_plain=True)

    def _compute_gradients(
        self, first: Batch, batches: list[Batch], lr: float | None
    ) -> list[Tensor]:
        if first.signature not in self.selector.variants:
            self.selector.check_signature(first, self.plan)
        restores = [step.create_checkpoint() for step in self.steps]
        try:
            terms = self._map_steps(lambda i: self.steps[i].compute_gradients(batches[i]))
            if self.optimizers[0].is_iterative:  # Too slow to finish after an interrupt.
                self._map_steps(lambda index: self.steps[index].update(lr))
            return terms
        except BaseException:
            for restore in restores:
                restore()
            raise

    def _map_steps[T](self, function: Callable[[int], T]) -> list[T]:
        """Users' Python runs on the caller's thread, unless it is pure."""
        if self.plan.is_replayed:
            return self.workers.map_partitions(function)
        return [function(index) for index in range(len(self.steps))]

    def _can_skip_checkpoints(self, batch: Batch) -> bool:
        """Whether the steps are recorded, and short enough to finish after an interrupt."""
        return self.step_seconds <= _ROUND_SECONDS and all(
            isinstance(step, ReplayedStep) and batch.signature in step.cache for step in self.steps
        )

    def _count_use(self, batch: Batch) -> None:
        """A recording pays only for a signature that recurs."""
        # A plain step drops its padding, so the signature does not determine its shapes.
        if self.plan.is_replayed and (self.plan.is_batched or not batch.is_padded):
            self.use_counts[batch.signature] += 1
            is_frequent = self.use_counts[batch.signature] >= _USES_BEFORE_RECORDING
            if is_frequent and len(self.recorded_signatures) < _MAX_RECORDINGS:
                self.recorded_signatures.add(batch.signature)

    def _next_batch(self, feed: Feed, index: int, redrawn: Sequence[NamedTensors]) -> Batch:
        batch = next(feed.batches[index])
        batch.redrawn = redrawn and select_redrawn(redrawn, self.workers.partitions[index])
        return batch

    def _reserve_history(self, step_count: int) -> np.ndarray:
        """Where the terms of the next steps go."""
        stop = self.step_count + step_count
        if stop > len(self.history):
            self.history = np.pad(self.history, [(0, stop), (0, 0), (0, 0)])
        return self.history[self.step_count : stop, :-1]

    def _commit_history(self, step_count: int) -> None:
        terms = self.history[self.step_count : self.step_count + step_count]
        terms[:, -1] = terms[:, 1:-1].sum(1)
        self.step_count += step_count

    def demote(self, reason: str, to_plain: bool = False) -> None:
        """Take the next slower path from now on."""
        stays_batched = self.plan.is_batched and self.plan.is_replayed and not to_plain
        with defer_interrupts():
            self.plan = replace(
                self.plan, is_batched=stays_batched, is_replayed=False, reason=reason
            )
            if not stays_batched:
                self._unstack_optimizers()
                if self.stack:
                    self.stack.unstack()
                self.stack = self.snapshot = self.first_snapshot = None
                self.inner_steps = self._create_inner_steps()
            self.steps = self.inner_steps

    def _unstack_optimizers(self) -> None:
        for step in self.inner_steps:
            if isinstance(step, BatchedStep):
                step.unstack_optimizers()

    def _create_inner_steps(self) -> list[Step]:
        members, optimizers, partitions = self.members, self.optimizers, self.workers.partitions
        if not self.plan.is_batched:
            use: Any = use_member_generators if self.plan.is_replayed else use_as_global_generator
            joint = self.selector.joint_signatures if self.plan.is_replayed else ()
            return [
                PlainStep(members[p], optimizers[p], self.objective, use, joint) for p in partitions
            ]
        fingerprints, variants = self.selector.fingerprints, self.selector.variants
        # Their gradients arrive transposed. A Trainer's members are visible, and stay contiguous.
        layers = () if self.options.is_streaming else members[0].network.modules()
        transposed = {id(layer.weight) for layer in layers if type(layer) is nn.Linear}
        stack = self.stack = TensorStack(
            list(map(list_member_tensors, members, fingerprints)), transposed
        )
        return [
            BatchedStep(
                members[p], optimizers[p], fingerprints[p.start], stack.select_members(p),
                self.objective, variants,
            )
            for p in partitions
        ]  # fmt: skip

    def _wrap_steps(self) -> list[Step]:
        pools = [MemoryPool() for _ in range(self.workers.count)]
        return [
            ReplayedStep(step, self.recorded_signatures, pools[index % len(pools)])
            for index, step in enumerate(self.inner_steps)
        ]

    @contextmanager
    def _use_caller_context(self) -> Iterator[None]:
        """Seed this step, and override the caller's modes. The objective applies the autocast."""
        with (
            seed_global_generators(hash((self.options.seed, self.step_count)), self.device),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield


def _find_empty_member(batch: Batch) -> str:
    """Such a member skips the step, which a shared optimiser cannot do."""
    return "a member had no row of positive weight in a batch" if 0 in batch.row_counts else ""
