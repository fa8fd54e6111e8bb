"""A step that runs the members' Python once, under ``vmap``."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repulsive.engine.batches import Batch, Rows
from repulsive.engine.fingerprint import Fingerprint
from repulsive.engine.member import Member, NamedTensors
from repulsive.engine.objective import Objective
from repulsive.engine.optimizers import MemberOptimizer, stack_optimizers
from repulsive.engine.plain import (
    FallbackError,
    Restore,
    create_checkpoint,
    defer_interrupts,
    summarize_error,
)
from repulsive.engine.rng import use_member_generators
from repulsive.engine.stack import BatchingRules, Template
from repulsive.engine.trees import list_tensors, map_tensors


class Variant(NamedTuple):
    """How to batch one signature of batch, as the first-step check found.

    Attributes:
        joint: Whether rows and penalty points can go through the network in one call.
        is_random: Whether the step draws random numbers.
        calls: The PyTorch functions that the checked step called.
    """

    joint: bool
    is_random: bool
    calls: list[Any]


class FunctionalObjective:
    """A member's loss as a function of its tensors, as :func:`list_member_tensors` orders them."""

    def __init__(self, member: Member, fingerprint: Fingerprint, objective: Objective) -> None:
        self.template, self.objective = Template(fingerprint), objective
        roots = self.template.roots
        pairs = zip(member.penalties, roots["penalties"], strict=True)
        penalties = [replace(penalty, formula=formula) for penalty, formula in pairs]
        self.member = replace(
            member, network=roots["network"], error=roots["error"], penalties=penalties
        )

    def compute_terms(self, tensors: list[Tensor], batch: Batch, index: int) -> Tensor:
        """For the member at ``index`` of the batch, without ``vmap``."""
        penalty_tensors = batch.merge_redrawn(self.get_penalty_tensors(tensors), index)
        rows = batch.get_member_rows(index)
        with self.template.use_tensors(tensors):
            return self.objective.compute_terms(self.member, batch, rows, penalty_tensors, False)

    def compute_stacked_terms(
        self, stacks: list[Tensor], batch: Batch, joint: bool, is_random: bool
    ) -> tuple[Tensor, list[Any]]:
        """For all members: the terms, ``(terms, members)``, and the PyTorch functions called."""
        rules, state_count = BatchingRules(), len(self.template.tensors)
        penalty_tensors = batch.merge_redrawn(self.get_penalty_tensors(stacks), slice(None))

        def compute(*tensors: Tensor) -> Tensor:
            remaining = iter(tensors[state_count:])
            rows = Rows(*(map_tensors(lambda _: next(remaining), part) for part in batch.rows))
            penalties = [map_tensors(lambda _: next(remaining), own) for own in penalty_tensors]
            with self.template.use_tensors(tensors), rules:
                return self.objective.compute_terms(self.member, batch, rows, penalties, joint)

        function = torch.func.vmap(
            compute, out_dims=1, randomness="different" if is_random else "error"
        )
        terms = function(*stacks[:state_count], *list_tensors([*batch.rows, *penalty_tensors]))
        return terms, rules.calls

    def get_penalty_tensors(self, tensors: list[Tensor]) -> list[NamedTensors]:
        remaining = iter(tensors[len(self.template.tensors) :])
        return [
            {name: map_tensors(lambda _: next(remaining), tree) for name, tree in p.tensors.items()}
            for p in self.member.penalties
        ]


class BatchedStep:
    """The step of members whose tensors are views of ``stacks``.

    Args:
        members: The members.
        optimizers: Their own optimisers, which :meth:`unstack_optimizers` brings up to date.
        fingerprint: The first member's.
        stacks: Their tensors, as :func:`list_member_tensors` orders them.
        objective: Their loss.
        variants: By the signature of each batch that will come.
    """

    def __init__(
        self,
        members: Sequence[Member],
        optimizers: Sequence[MemberOptimizer],
        fingerprint: Fingerprint,
        stacks: list[Tensor],
        objective: Objective,
        variants: dict[str, Variant],
    ) -> None:
        self.members, self.member_optimizers = members, optimizers
        self.stacks, self.variants = stacks, variants
        self.function = FunctionalObjective(members[0], fingerprint, objective)
        by_id = dict(zip(map(id, fingerprint.tensors), stacks, strict=False))
        self.optimizers: Sequence[MemberOptimizer] = [stack_optimizers(optimizers, by_id)]
        parameters = set(map(id, members[0].network.parameters()))
        owners = list_member_tensors(members[0], fingerprint)
        self.mutable = [
            s for s, own in zip(stacks, owners, strict=True) if id(own) not in parameters
        ]
        self.constants = stacks[len(fingerprint.tensors) :]
        self.generators = [member.generator for member in members]

    def compute_gradients(self, batch: Batch) -> Tensor:
        variant = self.variants[batch.signature]
        for stack in self.stacks:
            stack.grad = None
        try:
            draws = use_member_generators(self.generators) if variant.is_random else nullcontext()
            with defer_interrupts(), draws:  # An interrupt could leave one of PyTorch's modes on.
                terms, calls = self.function.compute_stacked_terms(
                    self.stacks, batch, variant.joint, variant.is_random
                )
            terms.sum().backward()
        except FallbackError:
            raise
        except Exception as error:
            raise FallbackError(f"vmap failed ({summarize_error(error)})") from error
        if calls != variant.calls:
            raise FallbackError("a step called other torch functions than the first one")
        return terms.detach()

    def update(self, lr: float | None) -> None:
        self.optimizers[0].set_lr(lr)
        self.optimizers[0].inner.step()

    def create_checkpoint(self, others: Sequence[Tensor] = ()) -> Restore:
        is_random = any(variant.is_random for variant in self.variants.values())
        return create_checkpoint([*self.mutable, *others], self.generators if is_random else ())

    def unstack_optimizers(self) -> None:
        for index, optimizer in enumerate(self.member_optimizers):
            optimizer.copy_state_from(self.optimizers[0], index)


def list_member_tensors(member: Member, fingerprint: Fingerprint) -> list[Tensor]:
    """Every tensor that differs between members: the modules' state, and then the penalties'."""
    return fingerprint.tensors + list_tensors([penalty.tensors for penalty in member.penalties])
