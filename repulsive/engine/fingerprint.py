"""What the engine knows of users' objects: their shallow ``vars()``, and never their code."""

import copy
import sys
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import cache, partial
from operator import getitem, is_
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any
from weakref import ReferenceType

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from repulsive.engine.member import get_state_tensors

TENSOR_HOOK_TABLES = "_backward_hooks", "_post_accumulate_grad_hooks"
MEMORY_GETTERS = Tensor.data_ptr, Tensor.stride, Tensor.numel
_SCALARS = NoneType, int, float, complex, str, bytes, Enum, np.generic, torch.dtype, torch.device
_BUILTIN_SCALARS = {NoneType, bool, int, float, str}
_ALLOWED_PACKAGES = "repulsive.", "torch.nn.modules."
_ALLOWED_MODULES = "torch", "torch.nn.functional", "torch._C._nn"


class Fingerprint:
    """The attributes of some modules and callables, down to scalars and identities.

    Modules, containers and partials are described by their content. Any other object, such as a
    closure, is described by its identity.

    Args:
        roots: The objects, by name.
        state: The tensors whose values may differ between equal fingerprints.

    Attributes:
        entries: A description of each attribute, by its path.
        tensors: Those of ``state`` that were reached, in a fixed order.
        slots: Each container, key and index in ``tensors`` at which such a tensor is held.
        opaque: The objects that are described by identity.
        functions: Those of them that are Python functions, by path.
        containers: All dicts, lists and sets, except ``hook_tables``.
        impure_name: The first class, function or object that is not on the allow-list, or "".
    """

    def __init__(self, roots: dict[str, Any], state: Iterable[Tensor] = ()) -> None:
        self.roots, self.impure_name = roots, ""
        self.entries: dict[str, Any] = {}
        self.tensors: list[Tensor] = []
        self.slots: list[tuple[Any, Any, int]] = []
        self.opaque: list[Any] = []
        self.functions: dict[str, FunctionType] = {}
        self.containers: list[Any] = []
        self.hook_tables = _list_global_hook_tables()
        self._state_ids = set(map(id, state))
        self._tensor_indices: dict[int, int] = {}
        self._paths: dict[int, str] = {}
        for name, root in roots.items():
            self._visit(name, root, None, None, expand=is_callable_object(root))

    def has_hooks(self) -> bool:
        tables = (getattr(t, name, True) for t in self.tensors for name in TENSOR_HOOK_TABLES)
        return any(self.hook_tables) or any(tables)

    def find_difference(self, other: "Fingerprint") -> str:
        """The path of an attribute in which the two differ, or ""."""
        if self.entries == other.entries:
            return ""
        paths = self.entries | other.entries
        return next(p for p in paths if self.entries.get(p) != other.entries.get(p))

    def copy_roots(self, share_state: bool = True) -> dict[str, Any]:
        """New modules and containers around the same opaque objects."""
        shared = self.opaque + self.tensors if share_state else self.opaque
        return copy.deepcopy(self.roots, {id(item): item for item in shared})

    def _visit(self, path: str, value: Any, owner: Any, key: Any, expand: bool = False) -> None:
        children: Iterable[tuple[Any, Any]] = ()
        container = None
        if id(value) in self._state_ids:
            index = self._tensor_indices.setdefault(id(value), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(value)
            self.slots.append((owner, key, index))
            self.entries[path] = index, value.shape, value.dtype, value.device, value.requires_grad
            self._check_allow_list(type(value))
        elif id(value) in self._paths:
            self.entries[path] = self._paths[id(value)]
        elif expand or isinstance(value, (dict, nn.Module, list, set)):
            self._paths[id(value)], self.entries[path] = path, type(value)
            container = value if isinstance(value, (dict, list, set)) else vars(value)
            self.containers.append(container)
            children = self._list_children(value, container)
        elif isinstance(value, _SCALARS):
            self.entries[path] = type(value), value
        elif isinstance(value, tuple | partial | MethodType | ReferenceType):
            self.entries[path], children = type(value), enumerate(_list_components(value))
        else:
            self.entries[path] = id(value)
            self.opaque.append(value)
            self._check_allow_list(type(value) if isinstance(value, Tensor) else value)
            if isinstance(value, FunctionType):
                self.functions[path] = value
                if not (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
                    self.entries[path] = value.__code__, id(value.__globals__)
        for name, child in children:
            if type(child) in _BUILTIN_SCALARS:  # Most attributes are, and a call takes longer.
                self.entries[f"{path}.{name}"] = type(child), child
            else:
                self._visit(f"{path}.{name}", child, container, name)

    def _list_children(self, value: Any, container: Any) -> Iterable[tuple[Any, Any]]:
        if container is value:
            return value.items() if isinstance(value, dict) else enumerate(value)
        self._check_allow_list(type(value))
        if not isinstance(value, nn.Module):
            return container.items()
        hook_names, other_names = _partition_names(tuple(container))
        self.hook_tables += [container[name] for name in hook_names]
        return [(name, container[name]) for name in other_names]

    def _check_allow_list(self, item: Any) -> None:
        if not self.impure_name and not _is_allowed(item):
            self.impure_name = getattr(item, "__qualname__", type(item).__name__)


class Snapshot:
    """Tells quickly whether fingerprinted objects were modified, other than in tensors' values.

    Args:
        fingerprints: Of the objects.
        getters: The properties of their tensors to watch.
    """

    def __init__(self, fingerprints: Sequence[Fingerprint], getters: Sequence[Any] = ()) -> None:
        containers = [c for fingerprint in fingerprints for c in fingerprint.containers]
        self.empty = [container for container in containers if not container]
        self.containers = [container for container in containers if container]
        self.copies = list(map(copy.copy, self.containers))
        # A comparison by value would take a new tensor of one element for the old one.
        slots = [slot for f in fingerprints for slot in f.slots if isinstance(slot[0], dict | list)]
        self.owners, self.keys = [slot[0] for slot in slots], [slot[1] for slot in slots]
        self.slot_values = list(map(getitem, self.owners, self.keys))
        tensors = {
            id(t): t for f in fingerprints for t in f.tensors + f.opaque if isinstance(t, Tensor)
        }
        self.tensors = [tensor for tensor in tensors.values() if tensor.layout == torch.strided]
        self.properties = [(getter, list(map(getter, self.tensors))) for getter in getters]
        self.fingerprints, self.had_hooks = fingerprints, [f.has_hooks() for f in fingerprints]
        self.handle_id = RemovableHandle.next_id

    def is_current(self) -> bool:
        # Registering any hook issues a handle, so the tables need no scan until then.
        if (handle_id := RemovableHandle.next_id) != self.handle_id:
            if [f.has_hooks() for f in self.fingerprints] != self.had_hooks:
                return False
            self.handle_id = handle_id
        try:
            return (
                not any(self.empty)
                and self.containers == self.copies
                and all(map(is_, map(getitem, self.owners, self.keys), self.slot_values))
                and all(list(map(get, self.tensors)) == values for get, values in self.properties)
            )
        except (RuntimeError, ValueError):  # An array was replaced, and has no single truth value.
            return False


def create_fingerprints(roots: Sequence[dict[str, Any]]) -> list[Fingerprint]:
    """One for each member. Tensors that all members hold are described by identity."""
    states = [
        [t for m in own.values() if isinstance(m, nn.Module) for t in get_state_tensors(m).values()]
        for own in roots
    ]
    shared = set(map(id, states[0])) & set(map(id, states[-1])) if len(roots) > 1 else set()
    return [
        Fingerprint(own, [tensor for tensor in state if id(tensor) not in shared])
        for own, state in zip(roots, states, strict=True)
    ]


def find_batching_obstacle(fingerprints: Sequence[Fingerprint]) -> str:
    """Why the first member's modules cannot run on every member's tensors, or ""."""
    first = fingerprints[0]
    if any(fingerprint.has_hooks() for fingerprint in fingerprints):
        return "the network has hooks"
    for index, other in enumerate(fingerprints):
        if path := first.find_difference(other):
            return f"members 0 and {index} differ in {path.replace('._modules', '')}"
    if not all(isinstance(owner, dict | list) for owner, _, _ in first.slots):
        return "a layer caches its parameters, as recurrent layers do"
    tensors = [tensor for tensor in first.tensors if tensor.numel()]
    if any(tensor.layout != torch.strided for tensor in tensors):
        return "the network has sparse tensors"
    if len({tensor.untyped_storage().data_ptr() for tensor in tensors}) < len(tensors):
        return "the network has tensors that share memory"
    return ""


def is_allow_listed(value: Any) -> bool:
    """Whether a module or callable consists only of PyTorch's code and this library's."""
    fingerprint = Fingerprint({"value": value})
    return not fingerprint.impure_name and not fingerprint.has_hooks()


def is_callable_object(value: Any) -> bool:
    """Whether ``value`` is an instance with ``__call__``, as opposed to any kind of function."""
    is_function = isinstance(value, partial | MethodType | type) or hasattr(value, "__name__")
    return callable(value) and not is_function and hasattr(value, "__dict__")


def _is_allowed(item: Any) -> bool:
    if isinstance(item, FunctionType):  # functools.wraps copies __module__, but not the globals.
        module = item.__globals__.get("__name__", "")
    elif isinstance(item, type | BuiltinFunctionType):
        module = item.__module__ or ""
    else:
        return False
    is_listed = module.startswith(_ALLOWED_PACKAGES) or module in _ALLOWED_MODULES
    if isinstance(item, type) and issubclass(item, nn.Module):
        return is_listed and _is_allowed(item.forward)
    return is_listed or item is nn.Parameter


def _list_components(value: Any) -> Sequence[Any]:
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    return [value()] if isinstance(value, ReferenceType) else value


@cache
def _partition_names(names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """A module's tables of the hooks that a step runs, and its attributes that hold no hooks."""
    tables = [name for name in names if name.startswith("_") and "_hooks" in name]
    active = [name for name in tables if "forward" in name or "backward" in name]
    return active, [name for name in names if name not in tables]


def _list_global_hook_tables() -> list[dict[int, Any]]:
    namespace = vars(sys.modules[nn.Module.__module__])
    return [namespace[name] for name in _partition_names(tuple(namespace))[0]]
