"""Predicting with many members: a few rows through one stack, and many rows in chunks."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from repulsive.engine.fingerprint import (
    MEMORY_GETTERS,
    Fingerprint,
    Snapshot,
    create_fingerprints,
    find_batching_obstacle,
)
from repulsive.engine.initialization import find_shared_frozen_parameters
from repulsive.engine.member import get_state_tensors
from repulsive.engine.passes import get_addresses
from repulsive.engine.plain import FallbackError, are_close, create_checkpoint
from repulsive.engine.replay import Recording, reads_values
from repulsive.engine.rng import (
    Arguments,
    Operator,
    can_intercept_operators,
    intercept_operators,
    use_constant_samples,
)
from repulsive.engine.stack import BatchingRules, Template, TensorStack
from repulsive.engine.trees import (
    Tree,
    call_module,
    concatenate_tensors,
    count_rows,
    index_tensors,
    list_tensors,
    map_tensors,
)

_MIN_STACKED_MEMBERS, _MAX_STACKED_BYTES = 8, 2**20
_CHUNK_VALUES, _MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 2**16, 64, 2048
_MAX_UNSPLIT_CHUNKS, _MAX_UNSPLIT_CHUNKS_IF_PURE, _PROBE_ROWS = 32, 4, 32


class StackedPredictor:
    """Evaluates networks whose tensors are views of a stack, under ``vmap``."""

    def __init__(self, networks: nn.ModuleList, stack: TensorStack) -> None:
        self.module_list, self.networks, self.stack = networks, list(networks), stack
        self.functions: dict[torch.Size, Callable[[Tensor], Tensor] | None] = {}
        self.lock = threading.Lock()

    def __reduce__(self) -> Any:
        return create_stacked_predictor, (self.module_list,)

    def is_current(self, networks: nn.ModuleList) -> bool:
        """Whether the networks still differ only in the values that the stack holds."""
        if list(networks) != self.networks or self.networks[0].training:
            return False
        return bool(self._snapshot and self._snapshot.is_current())

    def predict(self, x: Tensor) -> Tensor | None:
        """``(members, rows, ...) -> (members, rows, ...)``, or None if ``vmap`` cannot do it."""
        with self.lock, suppress(FallbackError):
            if x.shape not in self.functions:
                with torch.inference_mode(False), torch.no_grad():
                    self.functions[x.shape] = self._compile(x) if self._snapshot else None
            function = self.functions[x.shape]
            return function and function(x)
        return None

    @cached_property
    def _fingerprints(self) -> list[Fingerprint]:
        return create_fingerprints([{"network": network} for network in self.networks])

    @cached_property
    def _stacks(self) -> list[Any]:
        by_id = dict(zip(map(id, self.stack.members[0]), self.stack.tensors, strict=True))
        return [by_id.get(id(tensor)) for tensor in self._fingerprints[0].tensors]

    @cached_property
    def _snapshot(self) -> Snapshot | None:
        if find_batching_obstacle(self._fingerprints) or any(s is None for s in self._stacks):
            return None
        columns = zip(*(fingerprint.tensors for fingerprint in self._fingerprints), strict=True)
        for column, stack in zip(columns, self._stacks, strict=True):
            layouts = [[(t.data_ptr(), t.stride()) for t in own] for own in (column, stack)]
            if layouts[0] != layouts[1]:
                return None
        return Snapshot(self._fingerprints, MEMORY_GETTERS)

    def _compile(self, example: Tensor) -> Callable[[Tensor], Tensor] | None:
        """A function that matches the first and the last member's own call on ``example``."""
        template, stacks = Template(self._fingerprints[0]), self._stacks

        def predict_member(tensors: list[Tensor], x: Tensor) -> Tensor:
            with template.use_tensors(tensors), BatchingRules():
                return call_module(template.roots["network"], x)

        def predict_all(x: Tensor) -> Tensor:
            try:
                return torch.func.vmap(predict_member)(stacks, x)
            except RuntimeError as error:
                raise FallbackError(str(error)) from error

        restore = create_checkpoint(stacks)
        try:
            actual = predict_all(example)
            restore()
            expected = [predict_member([s[i] for s in stacks], example[i]) for i in (0, -1)]
            if not (isinstance(actual, Tensor) and are_close([actual[0], actual[-1]], expected)):
                return None
        except Exception:  # If the fault is the user's, the members' own calls raise it.
            return None
        finally:
            restore()
        if self._fingerprints[0].impure_name or not example.is_cpu:
            return predict_all
        inputs = example.clone(memory_format=torch.contiguous_format)
        try:
            recording = Recording(lambda: [predict_all(inputs)], restore)
        except FallbackError:
            return predict_all
        restore()

        def replay(x: Tensor) -> Tensor:
            inputs.copy_(x)
            recording.replay()
            return recording.outputs[0].clone()

        return replay


def create_stacked_predictor(networks: nn.ModuleList) -> StackedPredictor | None:
    """Move many small networks, to whose tensors nothing refers yet, into one stack."""
    with suppress(AttributeError):  # During a deep copy, a member may be incomplete.
        if len(networks) < _MIN_STACKED_MEMBERS:
            return None
        shared = set(map(id, find_shared_frozen_parameters(list(networks))))
        states = [
            [t for t in get_state_tensors(n).values() if id(t) not in shared] for n in networks
        ]
        layouts = [[(t.shape, t.dtype, t.device) for t in state] for state in states]
        tensors = [tensor for state in states for tensor in state]
        if (
            all(layout == layouts[0] for layout in layouts)
            and all(t.layout == torch.strided and not (t.is_cpu and t.is_shared()) for t in tensors)
            and len(get_addresses(tensors)) == len(tensors)
            and sum(tensor.nbytes for tensor in states[0]) <= _MAX_STACKED_BYTES
        ):
            return StackedPredictor(networks, TensorStack(states))
    return None


def predict_members(networks: Sequence[nn.Module], inputs: Sequence[Tree]) -> list[Tree]:
    """Each network's outputs for its inputs. Many rows are split, if that changes nothing."""
    row_count, chunk_rows = count_rows(inputs[0]), count_chunk_rows(inputs[0])
    outputs, previous, can_split = [], None, False
    for network, x in zip(networks, inputs, strict=True):
        if row_count > _MAX_UNSPLIT_CHUNKS_IF_PURE * chunk_rows:
            (fingerprint,) = create_fingerprints([{"network": network}])
            if not previous or fingerprint.find_difference(previous) or fingerprint.has_hooks():
                is_large = row_count > _MAX_UNSPLIT_CHUNKS * chunk_rows
                can_split = (is_large or not fingerprint.impure_name) and _is_row_wise(
                    fingerprint, x
                )
                previous = None if fingerprint.has_hooks() else fingerprint
        outputs.append(call_in_chunks(network, x) if can_split else call_module(network, x))
    return outputs


def count_chunk_rows(x: Tree) -> int:
    """A number of rows whose activations stay in the cache."""
    row_size = sum(tensor.shape[1:].numel() for tensor in list_tensors(x))
    return min(max(_CHUNK_VALUES // max(row_size, 1), _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)


def call_in_chunks(network: nn.Module, x: Tree) -> Tree:
    """The chunks have nearly equal sizes, since a network may squeeze a single row away."""
    row_count = count_rows(x)
    chunk_count = max(1, -(-row_count // count_chunk_rows(x)))
    bounds = [row_count * index // chunk_count for index in range(chunk_count + 1)]
    chunks = (index_tensors(x, slice(*pair)) for pair in pairwise(bounds))
    return concatenate_tensors([call_module(network, chunk) for chunk in chunks])


def _is_row_wise(fingerprint: Fingerprint, x: Tree) -> bool:
    """Whether a sample of rows gives the same outputs in two calls, with no branch on a value."""

    def refuse_reads(operator: Operator, arguments: Arguments) -> Any:
        if reads_values(operator, arguments):
            raise FallbackError("the network reads a tensor's values")
        return operator(**arguments)

    if fingerprint.has_hooks():
        return False
    sample = index_tensors(x, slice(None, None, count_rows(x) // _PROBE_ROWS))
    sample = map_tensors(Tensor.detach, sample)
    with suppress(Exception):  # If the fault is the user's, the call on all rows raises it.
        network = fingerprint.copy_roots(share_state=False)["network"]
        reads = intercept_operators(refuse_reads) if can_intercept_operators() else nullcontext()
        with use_constant_samples([]), reads:
            expected = call_module(network, sample)
            parts = (index_tensors(sample, part) for part in (slice(5), slice(5, None)))
            actual = concatenate_tensors([call_module(network, part) for part in parts])
        return are_close(list_tensors(actual), list_tensors(expected), power=0.75)
    return False
