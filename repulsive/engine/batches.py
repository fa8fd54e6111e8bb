"""The tensors that the members' losses read at each step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from repulsive.engine.member import Member, NamedTensors
from repulsive.engine.rng import seed_global_generators
from repulsive.engine.trees import Tree, index_tensors, list_tensors, map_tensors, stack_tensors

# These sizes determine the order of random draws, and so what a seed gives.
_PREFETCHED_VALUES, _PREFETCHED_ROWS, _MAX_PREFETCHED_STEPS = 2**16, 2**13, 500
_MAX_SHUFFLED_ROWS = 2**17


class Rows(NamedTuple):
    """Inputs, targets, and the factor of each row's error."""

    x: Tree
    y: Tree
    weights: Tensor

    def select(self, index: Any) -> "Rows":
        return Rows(index_tensors(self.x, index), index_tensors(self.y, index), self.weights[index])


class Dataset(NamedTuple):
    """Validated data. ``weights`` is ``(rows,)`` or ``(members, rows)``, or None if equal."""

    x: Tree
    y: Tree
    weights: Tensor | None
    per_member: bool

    @property
    def row_count(self) -> int:
        return list_tensors(self.x)[0].shape[self.per_member]


@dataclass(eq=False)
class Batch:
    """One step's tensors, each with a leading member axis.

    Attributes:
        rows: A member with too few rows is padded with copies of them, of weight 0.
        row_counts: Each member's number of rows, without padding.
        is_weighted: Whether any member's rows differ in weight, or are padded.
        is_padded: Whether any member of the ensemble has padding.
        autocast_dtype: That of the caller's ``torch.autocast``, if it is enabled.
        redrawn: For each penalty, the tensors that replace its fixed ones in this step.
        is_reused: Whether later steps come in the same ``rows`` tensors.
    """

    rows: Rows
    row_counts: list[int]
    is_weighted: bool
    is_padded: bool
    autocast_dtype: torch.dtype | None
    redrawn: Sequence[NamedTensors] = ()
    is_reused: bool = False

    @cached_property
    def signature(self) -> str:
        """Equal for batches that run the same kernels."""
        x, y = (map_tensors(lambda t: (*t.shape[1:], t.dtype), part) for part in self.rows[:2])
        return str((x, y, self.is_weighted, self.is_padded, self.autocast_dtype))

    def select_members(self, members: slice) -> "Batch":
        if members == slice(0, len(self.row_counts)):
            return self
        batch = object.__new__(Batch)  # With the cached signature, and faster than replace.
        vars(batch).update(
            vars(self), rows=self.rows.select(members), row_counts=self.row_counts[members]
        )
        return batch

    def split_rows(self, count: int) -> list["Batch"]:
        """``count`` consecutive batches of equal size, from rows of equal weight."""
        if count == 1:
            return [self]
        size = self.row_counts[0] // count
        weights = self.rows.weights.new_full((len(self.row_counts), size), 1 / size)
        parts = (
            self.rows.select((slice(None), slice(i * size, (i + 1) * size))) for i in range(count)
        )
        row_counts = [size] * len(self.row_counts)
        return [
            replace(self, rows=rows._replace(weights=weights), row_counts=row_counts)
            for rows in parts
        ]

    def copy_from(self, other: "Batch") -> None:
        if other.rows is not self.rows:
            map_tensors(Tensor.copy_, self.rows.x, other.rows.x)
            map_tensors(Tensor.copy_, self.rows.y, other.rows.y)
            if self.is_weighted:  # Otherwise the signature determines them.
                self.rows.weights.copy_(other.rows.weights)
        for targets, sources in zip(self.redrawn, other.redrawn, strict=True):
            for name, target in targets.items():
                map_tensors(Tensor.copy_, target, sources[name])

    def get_member_rows(self, index: int) -> Rows:
        return self.rows.select((index, slice(self.row_counts[index])))

    def merge_redrawn(self, fixed: list[NamedTensors], index: int | slice) -> list[NamedTensors]:
        """Each penalty's tensors for this step, for the members at ``index``."""
        redrawn = self.redrawn or [{}] * len(fixed)
        return [a | b for a, b in zip(fixed, select_redrawn(redrawn, index), strict=True)]


def select_redrawn(redrawn: Sequence[NamedTensors], index: int | slice) -> list[NamedTensors]:
    return [{name: index_tensors(tree, index) for name, tree in own.items()} for own in redrawn]


def create_uniform_batch(data: Dataset, member_count: int, like: Tensor) -> Batch:
    """All rows for each member, with equal weights in the dtype of ``like``."""
    shape, device_type = (member_count, data.row_count), like.device.type

    def expand(tensor: Tensor) -> Tensor:
        return tensor if data.per_member else tensor.expand(member_count, *tensor.shape)

    rows = Rows(
        map_tensors(expand, data.x),
        map_tensors(expand, data.y),
        like.new_full((), 1 / shape[1]).expand(shape),
    )
    is_autocast = torch.is_autocast_enabled(device_type)
    autocast_dtype = torch.get_autocast_dtype(device_type) if is_autocast else None
    return Batch(rows, [shape[1]] * member_count, False, False, autocast_dtype)


def create_batch(data: Dataset, weights: Sequence[Tensor], max_rows: int | None = None) -> Batch:
    """Each member's rows of positive weight, up to ``max_rows``. ``weights`` has one for each."""
    distinct = {id(own): own for own in weights}
    counts = {key: int(own.count_nonzero()) for key, own in distinct.items()}
    size = min(max(1, *counts.values()), max_rows or data.row_count)
    is_uniform = all(int((own == own.max()).sum()) == counts[key] for key, own in distinct.items())
    selected = {key: _select_first_rows(own, size) for key, own in distinct.items()}
    each = [selected[id(own)] for own in (weights if len(distinct) > 1 else weights[:1])]
    indices, factors = (
        torch.stack(column).expand(len(weights), -1) for column in zip(*each, strict=True)
    )
    batch = create_uniform_batch(data, len(weights), factors)
    x, y, _ = batch.rows
    if min(size, *counts.values()) < data.row_count:
        index = torch.arange(len(weights), device=indices.device)[:, None], indices
        x, y = map_tensors(lambda tensor: tensor[index].contiguous(), (x, y))
        factors = factors.contiguous()
    return replace(
        batch,
        rows=Rows(x, y, factors),
        row_counts=[min(counts[id(own)], size) for own in weights],
        is_weighted=not is_uniform or len(set(counts.values())) > 1,
        is_padded=min(counts.values()) < size,
    )


def iterate_minibatches(
    data: Dataset, batch: Batch, members: Sequence[Member], step_count: int
) -> Iterator[Batch]:
    """Refill ``batch``, which holds the rows of these ``members``, for each step."""
    batch, size = replace(batch, is_reused=True), batch.rows.weights.shape[1]
    if all(member.weights.count_nonzero() <= size for member in members):
        yield from repeat(batch)
    sources, targets = list_tensors([data.x, data.y]), list_tensors([batch.rows.x, batch.rows.y])
    sources = [source.flatten(0, 1) if data.per_member else source for source in sources]
    pairs = [(source, t.view(-1, *t.shape[2:])) for source, t in zip(sources, targets, strict=True)]
    offsets = [member.index * data.row_count * data.per_member for member in members]
    chunk_steps = max(1, min(step_count, _PREFETCHED_ROWS // size))
    for chunks in zip(*(_iterate_indices(m, size, chunk_steps) for m in members), strict=True):
        indices = torch.cat([own + at for (own, _), at in zip(chunks, offsets, strict=True)], 1)
        for index, weights in zip(indices, torch.stack([own for _, own in chunks], 1), strict=True):
            for source, target in pairs:
                torch.index_select(source, 0, index, out=target)
            batch.rows.weights.copy_(weights)
            yield batch


def iterate_redraws(
    members: Sequence[Member], step_count: int, seed: int
) -> Iterator[tuple[NamedTensors, ...]] | None:
    """For each step, each penalty's redrawn tensors with a leading member axis."""
    if not any(penalty.redraw for penalty in members[0].penalties):
        return None

    def iterate_penalty(penalty_index: int) -> Iterator[NamedTensors]:
        penalties = [member.penalties[penalty_index] for member in members]
        fixed = penalties[0].tensors
        if not penalties[0].redraw:
            yield from repeat({})
        value_count = sum(tensor.numel() for tensor in list_tensors(fixed))
        steps = max(1, min(step_count, _MAX_PREFETCHED_STEPS, _PREFETCHED_VALUES // value_count))
        for chunk_index in count():
            chunk_seed = hash((seed, penalty_index, chunk_index))
            with seed_global_generators(chunk_seed, members[0].weights.device):
                chunk = stack_tensors([p.redraw(steps) for p in penalties if p.redraw], 1)
            chunk = {name: map_tensors(Tensor.to, chunk[name], fixed[name]) for name in chunk}
            for step in range(steps):
                yield {name: index_tensors(value, step) for name, value in chunk.items()}

    return zip(*map(iterate_penalty, range(len(members[0].penalties))), strict=True)


def iterate_shuffled_rows(weights: Tensor, size: int, rng: np.random.Generator) -> Iterator[Tensor]:
    """Endless chunks of ``size`` indices: epoch after epoch of the rows of positive weight.

    Very many rows are drawn with replacement, since shuffling them would outlast a short fit.
    """
    used = None if weights.all() else np.flatnonzero(weights.cpu().numpy() > 0).astype(np.int32)
    row_count = len(weights if used is None else used)
    while row_count > _MAX_SHUFFLED_ROWS:
        drawn = rng.integers(row_count, size=size)
        yield torch.from_numpy(drawn if used is None else used[drawn]).to(
            weights.device, torch.long
        )
    used = np.arange(row_count, dtype=np.int32) if used is None else used
    queue = used[:0]
    while True:
        if (epochs := math.ceil((size - len(queue)) / row_count)) > 0:
            shuffled = rng.permuted(np.tile(used, (epochs, 1)), axis=1)
            queue = np.concatenate([queue, shuffled.ravel()])
        yield torch.from_numpy(queue[:size]).to(weights.device, torch.long)
        queue = queue[size:]


def _select_first_rows(weights: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The indices and factors of the first ``size`` rows of positive weight, padded if need be."""
    used, positions = weights.nonzero()[:size, 0], torch.arange(size, device=weights.device)
    if not len(used):
        return positions, weights[:size]
    indices = used[positions % len(used)]
    return indices, weights[indices] * (1 / weights[used].sum()) * (positions < len(used))


def _iterate_indices(member: Member, size: int, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Indices and factors, ``(steps, size)``, that estimate the weighted mean without bias."""
    row_count, total = int(member.weights.count_nonzero()), member.weights.sum()
    if row_count <= size:
        indices, factors = _select_first_rows(member.weights, size)
        yield from repeat((indices.expand(steps, -1), factors.expand(steps, -1)))
    for indices in iterate_shuffled_rows(member.weights, steps * size, member.batch_rng):
        factors = member.weights.index_select(0, indices) * (row_count / size / total)
        yield indices.view(steps, size), factors.view(steps, size)
