"""Selecting the training path, from the problem alone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from repulsive.engine.batched import FunctionalObjective, Variant, list_member_tensors
from repulsive.engine.batches import Batch
from repulsive.engine.fingerprint import create_fingerprints, find_batching_obstacle
from repulsive.engine.member import Member
from repulsive.engine.objective import Objective
from repulsive.engine.plain import (
    FallbackError,
    are_close,
    create_checkpoint,
    defer_interrupts,
    summarize_error,
)
from repulsive.engine.rng import Operator, can_intercept_operators, use_constant_samples
from repulsive.engine.trees import list_tensors

_MAX_BATCHED_BYTES = 2**20  # Beyond this, one member keeps a core busy.
_MAX_BATCHED_BYTES_ON_ACCELERATOR = 2**26
_MAX_REPLAYED_BYTES = 2**27
_CHECKED_AT_ONCE = 64


@dataclass(frozen=True)
class ExecutionPlan:
    """How the members are trained.

    Attributes:
        is_batched: Whether members share a call under ``vmap``.
        is_replayed: Whether steps, batched or not, are recorded and run without Python.
        reason: Why this path, and not a faster one.
        member_bytes: Roughly the memory that one member's step works on.
    """

    is_batched: bool
    is_replayed: bool
    reason: str
    member_bytes: int

    @property
    def name(self) -> str:
        return "replayed" if self.is_replayed else "batched" if self.is_batched else "plain"


class PathSelector:
    """Applies the rules of the three paths. Nothing that it runs changes a member."""

    def __init__(
        self, members: Sequence[Member], objective: Objective, replay: bool | None
    ) -> None:
        self.members, self.objective, self.replay = members, objective, replay
        self.fingerprints = create_fingerprints(list(map(_list_code, members)))
        self.variants: dict[str, Variant] = {}
        self.joint_signatures: set[str] = set()
        self.has_points = any("points" in penalty.tensors for penalty in members[0].penalties)
        self.can_check = False  # Whether the members' fingerprints allow a batched trial.
        impure_names = (fingerprint.impure_name for fingerprint in self.fingerprints)
        self.impure_name = next(filter(None, impure_names), "")
        has_hooks = any(fingerprint.has_hooks() for fingerprint in self.fingerprints)
        self.is_pure = bool(replay) or not (self.impure_name or has_hooks)

    def select_plan(self, batch: Batch, obstacle: str) -> ExecutionPlan:
        """The fastest path for a first batch. An ``obstacle`` is a reason to take the plain one."""
        row_bytes = sum(tensor[0].nbytes for tensor in list_tensors(batch.rows))
        plan = ExecutionPlan(False, False, obstacle, row_bytes)
        if obstacle:
            return plan
        obstacle = self._find_batching_obstacle()
        self.can_check, is_cpu = not obstacle, batch.rows.weights.is_cpu
        try:
            if self.is_pure or not obstacle:
                plan = replace(plan, member_bytes=self._measure_step(batch))
        except FallbackError as error:
            return replace(plan, reason=str(error))
        except Exception as error:  # If the fault is the user's, the first step raises it.
            return replace(plan, reason=f"a trial step failed ({summarize_error(error)})")
        max_bytes = _MAX_BATCHED_BYTES if is_cpu else _MAX_BATCHED_BYTES_ON_ACCELERATOR
        if plan.member_bytes > max_bytes:
            obstacle = obstacle or "the members are too large to gain from batching"
        try:
            if not obstacle:
                self._check_first_step(batch)
        except FallbackError as error:
            obstacle = str(error)
        replay_obstacles = {
            "replay=False": self.replay is False,
            "only steps on the CPU are replayed": not is_cpu,
            "this version of PyTorch cannot record a step": not can_intercept_operators(),
            "the step is too large to gain from a replay": plan.member_bytes > _MAX_REPLAYED_BYTES,
            f"{self.impure_name or 'a hook'} is not known to be pure: if it is, replay=True is "
            "faster": not self.is_pure,
        }
        replay_obstacle = next((reason for reason, holds in replay_obstacles.items() if holds), "")
        if not replay_obstacle:
            reason = "replay=True" if self.replay else "all of the step's code is known to be pure"
            return replace(plan, is_batched=not obstacle, is_replayed=True, reason=reason)
        reason = f"{obstacle}; {replay_obstacle}" if obstacle else replay_obstacle
        return replace(plan, is_batched=not obstacle, reason=reason)

    def resume_plan(self, saved: ExecutionPlan, batch: Batch) -> ExecutionPlan:
        """The saved plan, which an earlier first batch determined, if these members allow it."""
        self.can_check = not self._find_batching_obstacle()
        can_replay = self.is_pure and self.replay is not False and batch.rows.weights.is_cpu
        if (saved.is_batched and not self.can_check) or (saved.is_replayed and not can_replay):
            return self.select_plan(batch, "")
        return saved

    def check_signature(self, batch: Batch, plan: ExecutionPlan) -> None:
        """Prepare for a new signature of batch, or raise FallbackError."""
        if plan.is_batched:
            self._check_first_step(batch)
        elif plan.is_replayed and self.can_check and self.has_points:
            with suppress(FallbackError):  # The check also tells whether one call can be joint.
                self._check_first_step(batch)
            self.variants.setdefault(batch.signature, Variant(False, False, []))

    def _check_first_step(self, batch: Batch) -> None:
        """Add a variant for this signature that matches the plain step, or raise FallbackError."""
        if self.is_pure:  # Only interactions between rows can differ, so two members suffice.
            start = min(batch.row_counts.index(min(batch.row_counts)), len(self.members) - 2)
            groups = [slice(max(start, 0), start + 2)]
        else:
            starts = range(0, len(self.members), _CHECKED_AT_ONCE)
            groups = [slice(start, start + _CHECKED_AT_ONCE) for start in starts]
        for joint in (True, False) if self.has_points else (False,):
            try:
                variants = [self._compare_steps(group, batch, joint) for group in groups]
            except FallbackError as error:
                reason = str(error)
            except Exception as error:
                reason = f"vmap failed ({summarize_error(error)})"
            else:
                self.variants[batch.signature] = variants[0]
                self.joint_signatures.update([batch.signature] if joint else [])
                return
        raise FallbackError(reason)

    def validate_batch(self, batch: Batch) -> None:
        """Raise what the plain step would raise for a batch that no path can take."""
        try:
            self._measure_step(batch)
        except FallbackError:
            return

    def _find_batching_obstacle(self) -> str:
        is_single = len(self.members) == 1 and (self.impure_name or self.replay is False)
        return find_batching_obstacle(self.fingerprints) or (
            "there is only one member" if is_single else ""
        )

    def _measure_step(self, batch: Batch) -> int:
        """The bytes of the first member's weights, optimiser state and saved activations."""
        member, saved_bytes = self.members[0], []
        tensors = list_member_tensors(member, self.fingerprints[0])

        def measure(tensor: Tensor) -> Tensor:
            saved_bytes.append(tensor.nbytes)
            return tensor.detach()

        restore = create_checkpoint(tensors)
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(measure, Tensor.detach),
                use_constant_samples([]),
            ):
                if self.is_pure:
                    penalty_tensors = [penalty.tensors for penalty in member.penalties]
                    rows = batch.get_member_rows(0)
                    self.objective.compute_terms(member, batch, rows, penalty_tensors, joint=False)
                else:
                    self._create_function(0).compute_terms(tensors, batch, 0)
        finally:
            restore()
        return 3 * sum(tensor.nbytes for tensor in tensors) + sum(saved_bytes)

    @defer_interrupts()
    def _compare_steps(self, group: slice, batch: Batch, joint: bool) -> Variant:
        batch, function = batch.select_members(group), self._create_function(group.start)
        pairs = zip(self.members[group], self.fingerprints[group], strict=True)
        columns = zip(*(list_member_tensors(*pair) for pair in pairs), strict=True)
        stacks = [_perturb_stack(column) for column in columns]
        eps = torch.finfo(batch.autocast_dtype).eps if batch.autocast_dtype else 0
        expected = []
        draws: list[Operator] = []
        for index in range(len(batch.row_counts)):
            tensors = [s[index].detach().clone().requires_grad_(s.requires_grad) for s in stacks]
            with use_constant_samples(draws):
                terms = function.compute_terms(tensors, batch, index)
            expected.append(_collect_results(terms, tensors))
        with use_constant_samples([]):
            terms, calls = function.compute_stacked_terms(stacks, batch, joint, bool(draws))
        actual = _collect_results(terms.T, stacks)
        for index, expected_groups in enumerate(expected):
            for stacked, plain in zip(actual, expected_groups, strict=True):
                if not are_close([t if t is None else t[index] for t in stacked], plain, eps):
                    raise FallbackError("the first batched step differs from the plain one")
        return Variant(joint, bool(draws), calls)

    def _create_function(self, index: int) -> FunctionalObjective:
        return FunctionalObjective(self.members[index], self.fingerprints[index], self.objective)


def _list_code(member: Member) -> dict[str, Any]:
    """The modules and callables that a step runs."""
    formulas = [penalty.formula for penalty in member.penalties]
    return {"network": member.network, "error": member.error, "penalties": formulas}


def _perturb_stack(tensors: Sequence[Tensor]) -> Tensor:
    """A gate at zero would hide the layers behind it, and at a minimum gradients are only noise."""
    stack = torch.stack([tensor.detach() for tensor in tensors])
    if not tensors[0].requires_grad:
        return stack
    ramp = torch.linspace(0.1, 0.2, stack[0].numel()).view(stack.shape[1:]).to(stack)
    return (0.95 * stack if stack.any() else stack + ramp).requires_grad_()


def _collect_results(terms: Tensor, tensors: list[Tensor]) -> list[list[Any]]:
    """The terms, the gradients, and the tensors' values after the forward pass."""
    parameters = [tensor for tensor in tensors if tensor.requires_grad]
    gradients = torch.autograd.grad(terms.sum(), parameters, allow_unused=True)
    return [[terms.detach()], list(gradients), [tensor.detach() for tensor in tensors]]
