"""Recorded calls, and the passes that fold their constants and reuse their memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from repulsive.engine.rng import Arguments, Operator, is_random
from repulsive.engine.trees import Tree, list_tensors, map_tensors

aten = torch.ops.aten


class Call(NamedTuple):
    """An ATen operator, its arguments by name, and the tensors that must hold its results."""

    operator: Operator
    arguments: Arguments
    results: list[Any]

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Call":
        return Call(self.operator, *map_tensors(function, (self.arguments, self.results)))


class MemoryPool(list[UntypedStorage]):
    """Storages that hold only intermediate results."""


def create_copy(target: Tensor, source: Tensor) -> Call:
    return Call(aten.copy_.default, {"self": target, "src": source}, [])


def create_product(target: Tensor, left: Tensor, right: Tensor) -> Call:
    """``target = left @ right``, all with a leading batch axis."""
    if left.shape[2] == 1:
        return Call(aten.mul.Tensor, {"self": left, "other": right}, [target])
    if right.shape[2] == 1:  # BLAS is faster with one row than with one column.
        target, left, right = target[..., 0].unsqueeze(1), right[..., 0].unsqueeze(1), left.mT
    return Call(aten.bmm.default, {"self": left, "mat2": right}, [target])


def get_address(tensor: Tensor) -> int:
    """That of its storage, which its views share."""
    return tensor.untyped_storage().data_ptr()


def get_addresses(tree: Tree) -> set[int]:
    return set(map(get_address, list_tensors(tree)))


def fold_constants(calls: list[Call], constants: Sequence[Tensor]) -> list[Call]:
    """Drop the calls whose results are the same at every step: their memory still holds them."""
    mutating = [
        c for c in calls if c.operator._schema.is_mutable or "batch_norm" in c.operator.name()
    ]
    written = get_addresses([call.arguments for call in mutating])
    constant, remaining = get_addresses(list(constants)) - written, []
    for call in calls:
        results = get_addresses(call.results)
        inputs = set() if call.operator is aten.ones_like.default else get_addresses(call.arguments)
        if (
            results
            and inputs <= constant
            and not results & written
            and not is_random(call.operator)
        ):
            constant |= results
        else:
            remaining.append(call)
    return remaining


def reuse_memory(calls: list[Call], outputs: Sequence[Tensor], pool: MemoryPool) -> list[Call]:
    """Put each intermediate result in memory that no later call reads, while it is cached."""
    last_use = {address: i for i, call in enumerate(calls) for address in get_addresses(call[1:])}
    output_addresses = get_addresses(list(outputs))
    assigned: dict[int, UntypedStorage] = {}
    free_by_size: dict[int, list[UntypedStorage]] = defaultdict(list)
    for storage in pool:
        free_by_size[storage.nbytes()].append(storage)

    def relocate(tensor: Tensor) -> Tensor:
        storage = assigned.get(get_address(tensor))
        if storage is None:
            return tensor
        return tensor.new_empty(0).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    relocated = []
    for index, call in enumerate(calls):
        inputs = dict.fromkeys(map(get_address, list_tensors(call.arguments)))
        released = [
            address for address in inputs if address in assigned and last_use[address] == index
        ]
        for result in list_tensors(call.results):
            if get_address(result) in inputs or get_address(result) in output_addresses:
                continue
            storage = result.untyped_storage()
            if overwritten := next((a for a in released if _can_overwrite(call, a, result)), None):
                released.remove(overwritten)
                storage = assigned[overwritten]
            elif free := free_by_size[storage.nbytes()]:
                storage = free.pop()
            else:
                pool.append(storage)
            assigned[get_address(result)] = storage
        relocated.append(call.map_tensors(relocate))
        for address in released:
            free_by_size[assigned[address].nbytes()].append(assigned[address])
    return relocated


def _can_overwrite(call: Call, address: int, result: Tensor) -> bool:
    """Whether each element of ``result`` would replace the one that it is computed from."""

    def get_layout(tensor: Tensor) -> tuple[object, ...]:
        return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    inputs = [tensor for tensor in list_tensors(call.arguments) if get_address(tensor) == address]
    is_pointwise = torch.Tag.pointwise in call.operator.tags
    return is_pointwise and all(get_layout(tensor) == get_layout(result) for tensor in inputs)
