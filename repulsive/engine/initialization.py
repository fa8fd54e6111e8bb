"""From a factory, or from trained networks, to members that share no trainable state."""

import copy
import gc
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Protocol

import torch
from torch import Generator, Tensor, nn

from repulsive.engine.fingerprint import (
    MEMORY_GETTERS,
    TENSOR_HOOK_TABLES,
    Fingerprint,
    Snapshot,
    is_callable_object,
)
from repulsive.engine.member import (
    ErrorFunction,
    Member,
    TrainingModes,
    get_first_parameter,
    get_state_tensors,
    get_trainable_parameters,
)
from repulsive.engine.rng import (
    preserve_global_generators,
    seed_global_generators,
    set_global_seed,
    use_as_global_generator,
)
from repulsive.engine.trees import call_module, index_tensors, map_tensors

METHOD_SEED_OFFSET = 1
_CPU = torch.device("cpu")
_HOOK_REGISTRARS: Any = Tensor.register_hook, Tensor.register_post_accumulate_grad_hook


class Method(Protocol):
    """Anything that can make the members of an ensemble differ."""

    def apply(self, member: Member) -> None:
        """Change the member's network, its rows' weights or its penalties."""


def use_member_seed(
    generator: Generator, device: torch.device, offset: int = 0
) -> AbstractContextManager:
    """Seed the preserved global generators for one member. Saved files depend on these seeds."""
    set_global_seed(generator.initial_seed() + offset, device)
    return use_as_global_generator(generator)


class NetworkFactory:
    """Calls ``make``, and copies the parts that its modules share, except frozen parameters."""

    def __init__(self, make: Callable[[], nn.Module]) -> None:
        if isinstance(make, nn.Module) or not callable(make):
            raise TypeError("make must be a function that returns a module, like lambda: mlp(1, 1)")
        with seed_global_generators(0, _CPU):
            first, second = make(), make()
        if not isinstance(first, nn.Module):
            raise TypeError(f"make must return a torch.nn.Module; got {type(first).__name__}")
        if first is second:
            raise ValueError("make returned the same module twice; it must build a new one")
        if not get_trainable_parameters(first):
            raise ValueError("the network has no trainable parameters")
        self.make, self.device = make, get_first_parameter(first).device
        self.has_shared_parts = bool(_list_identities(first) & _list_identities(second))
        self.frozen = alias_parameters(find_shared_frozen_parameters([first, second]))

    def __call__(self) -> nn.Module:
        return clone_module(self.make(), self.frozen) if self.has_shared_parts else self.make()


class ErrorCopier:
    """Gives each member a copy of an error that is a callable object."""

    def __init__(self, error: ErrorFunction, members: Sequence[Member]) -> None:
        self.error, self.members, self.is_object = error, members, is_callable_object(error)
        self.snapshot: Snapshot | None = None
        self.values: list[tuple[Tensor, Tensor]] = []  # Each of its buffers, and a copy.
        self.refresh()

    def refresh(self) -> bool:
        """Copy it again if the user has modified it. Returns whether it was copied."""
        is_current = self.snapshot and self.snapshot.is_current()
        if not self.is_object or (is_current and all(a.equal(b) for a, b in self.values)):
            return False
        fingerprint = Fingerprint({"error": self.error})
        tensors = [item for item in fingerprint.opaque if isinstance(item, Tensor)]
        # Parameters, such as a teacher's, are never trained, so the members share them.
        shared = {id(tensor): tensor for tensor in tensors if isinstance(tensor, nn.Parameter)}
        self.values = [(t, t.detach().clone()) for t in tensors if id(t) not in shared]
        self.snapshot = Snapshot([fingerprint], MEMORY_GETTERS)
        for member in self.members:
            member.error = clone_module(self.error, shared)
        return True


def find_shared_frozen_parameters(networks: Sequence[nn.Module]) -> list[nn.Parameter]:
    """The frozen parameters that the first and the last network both hold."""
    identities = set(map(id, networks[-1].parameters())) if len(networks) > 1 else set()
    return [p for p in networks[0].parameters() if id(p) in identities and not p.requires_grad]


def alias_parameters(parameters: Iterable[Tensor]) -> dict[int, Any]:
    """A ``deepcopy`` memo of frozen parameters that share only the memory of these."""
    return {id(parameter): nn.Parameter(parameter.detach(), False) for parameter in parameters}


def unshare_unfrozen_parameters(networks: Sequence[nn.Module], shared: list[nn.Parameter]) -> None:
    """Give each network a copy of the ``shared`` parameters that now require gradients."""
    unfrozen = [parameter for parameter in shared if parameter.requires_grad]
    for network in networks if unfrozen else ():
        copies = {id(parameter): copy.deepcopy(parameter) for parameter in unfrozen}
        for layer in network.modules():
            for name, parameter in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, copies.get(id(parameter), parameter))
    shared[:] = [parameter for parameter in shared if not parameter.requires_grad]


def clone_module[T](module: T, shared: dict[int, Any] | None = None) -> T:
    """A deep copy that keeps gradient hooks and detaches cached activations.

    Raises:
        ValueError: If a function in the copy would still refer to the original.
    """
    fingerprint, shared = Fingerprint({type(module).__name__: module}), shared or {}
    tensors = {
        id(t): t for t in fingerprint.opaque if isinstance(t, Tensor) and id(t) not in shared
    }
    memo = {key: t.detach().clone() for key, t in tensors.items() if not t.is_leaf} | shared
    clone = copy.deepcopy(module, memo)
    # deepcopy shares functions, so each one must be independent of what was copied.
    functions = list(fingerprint.functions.items())
    functions += [("a hook", hook) for table in fingerprint.hook_tables for hook in table.values()]
    for key, tensor in tensors.items():
        for table, register in zip(TENSOR_HOOK_TABLES, _HOOK_REGISTRARS, strict=True):
            for hook in (getattr(tensor, table, None) or {}).values() if tensor.is_leaf else ():
                functions.append(("a gradient hook", copied_hook := copy.deepcopy(hook, memo)))
                register(memo[key], copied_hook)
    layers = module.modules() if isinstance(module, nn.Module) else [module]
    originals = {*map(id, layers), *tensors}
    for path, function in functions:
        if _refers_to(memo.get(id(function), function), originals):
            raise ValueError(
                f"cannot copy {type(module).__name__}: {path} is a closure over the module, so the "
                "copy would use the original's layers. Replace the closure with a method"
            )
    return clone


def apply_methods(members: Sequence[Member], methods: Sequence[Method]) -> None:
    device = get_first_parameter(members[0].network).device
    with preserve_global_generators(device):
        for member in members if methods else ():
            with use_member_seed(member.generator, device, METHOD_SEED_OFFSET):
                for method in methods:
                    method.apply(member)
            convert = partial(_copy_like, get_first_parameter(member.network))
            member.penalties = [
                replace(penalty, tensors=map_tensors(convert, penalty.tensors))
                for penalty in member.penalties
            ]


def materialize_lazy_layers(members: Sequence[Member]) -> None:
    """Lazy layers get their shapes from a first input."""
    for member in members if is_lazy(members[0].network) else ():
        device = get_first_parameter(member.network).device
        with (
            preserve_global_generators(device),
            use_member_seed(member.generator, device),
            TrainingModes([member.network]).use_eval_mode(),
            torch.no_grad(),
        ):
            call_module(member.network, index_tensors(member.x, slice(8)))


def is_lazy(network: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, get_state_tensors(network).values()))


def _refers_to(function: Any, identities: set[int]) -> bool:
    """Whether a function's closure or defaults reach one of these objects. Globals are skipped."""
    pending, visited = [function], set()
    while pending:
        item = pending.pop()
        if id(item) in identities:
            return True
        if id(item) not in visited and not isinstance(item, type | ModuleType):
            visited.add(id(item))
            if isinstance(item, FunctionType):
                pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
            else:
                pending += gc.get_referents(item)
    return False


def _copy_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """On the parameter's device and in its dtype. Scalars keep at least float32's range."""
    dtype = parameter.dtype if tensor.ndim else torch.promote_types(parameter.dtype, torch.float32)
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(parameter.device, dtype, copy=True)


def _list_identities(network: nn.Module) -> set[int]:
    """Of its layers, and of its tensors' memory."""
    tensors = [t for t in get_state_tensors(network).values() if not nn.parameter.is_lazy(t)]
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided and tensor.numel())
    return {*map(id, network.modules()), *(t.untyped_storage().data_ptr() for t in dense)}
