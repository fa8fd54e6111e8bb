"""Each member's random stream, although users' code draws from the global generators."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

type Operator = Any  # torch._ops.OpOverload, which is private.
type Arguments = dict[str, Any]

_global_generators_lock = threading.RLock()


@contextmanager
def preserve_global_generators(device: torch.device) -> Iterator[None]:
    """Restore the generators of PyTorch, NumPy, Python and ``device`` after the block."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    with _global_generators_lock, torch.random.fork_rng(devices, device_type=device.type):
        numpy_state, python_state = np.random.get_state(), random.getstate()
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def set_global_seed(seed: int, device: torch.device) -> None:
    """For use inside :func:`preserve_global_generators`."""
    seed %= 2**32
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if device.type not in ("cpu", "meta"):
        state = Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    with preserve_global_generators(device):
        set_global_seed(seed, device)
        yield


@contextmanager
def use_as_global_generator(generator: Generator) -> Iterator[None]:
    """Continue a member's stream in PyTorch's global generator, which must be preserved."""
    torch.set_rng_state(generator.get_state())
    yield
    generator.set_state(torch.get_rng_state())


def use_member_generators(generators: Generator | Sequence[Generator]) -> AbstractContextManager:
    """Route this thread's CPU draws to one generator or, under ``vmap``, to one for each member."""

    def draw(operator: Operator, arguments: Arguments) -> Any:
        overload = _find_generator_overload(operator)
        if overload is None or not _is_global_cpu_draw(arguments):
            return operator(**arguments)
        if isinstance(generators, Generator):
            return overload(**arguments | {"generator": generators})
        pairs = zip(_split_arguments(arguments, len(generators)), generators, strict=True)
        samples = [overload(**part | {"generator": generator}) for part, generator in pairs]
        return arguments["self"] if operator._schema.is_mutable else torch.stack(samples)

    return intercept_operators(draw, is_random)


def use_constant_samples(log: list[Operator]) -> AbstractContextManager:
    """Make this thread's draws constant, so that two runs can be compared. ``log`` lists them."""

    def draw(operator: Operator, arguments: Arguments) -> Any:
        if arguments.get("generator") is not None:
            return operator(**arguments)
        overload = _find_generator_overload(operator)
        if overload is None:  # Fused dropout, alone or in attention.
            rates = {"p", "dropout_p"} & arguments.keys()
            log.extend(operator for name in rates if arguments[name])
            return operator(**arguments | dict.fromkeys(rates, 0.0))
        log.append(operator)
        generator = Generator().manual_seed(len(log)) if _is_global_cpu_draw(arguments) else None
        result = overload(**arguments | {"generator": generator})
        return result.fill_(0.5) if result.is_floating_point() else result

    return intercept_operators(draw, is_random) if can_intercept_operators() else nullcontext()


def intercept_operators(
    handler: Callable[[Operator, Arguments], Any], predicate: Callable[[Operator], bool] = bool
) -> AbstractContextManager:
    """On this thread, run ``handler`` instead of each ATen operator that meets ``predicate``."""
    from torch.utils._python_dispatch import TorchDispatchMode  # Private, and so optional.

    return _create_mode_class(TorchDispatchMode)(handler, predicate)


def can_intercept_operators() -> bool:
    """Whether PyTorch has the private names that :func:`intercept_operators` uses."""
    try:
        with intercept_operators(lambda operator, arguments: operator(**arguments) + 1):
            marker = torch.zeros(1, device="cpu")
    except (ImportError, AttributeError, TypeError):
        return False
    return bool(marker)


@cache
def is_random(operator: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


@cache
def _create_mode_class(base: Any) -> type:
    class InterceptionMode(base):
        def __init__(self, handler: Callable[..., Any], predicate: Callable[..., bool]) -> None:
            super().__init__()
            self.handler, self.predicate = handler, predicate

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Avoids importing the compiler, which takes over a second.

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not self.predicate(func):
                return func(*args, **(kwargs or {}))
            names = (argument.name for argument in func._schema.arguments)
            return self.handler(func, dict(zip(names, args, strict=False)) | (kwargs or {}))

    return InterceptionMode


def _is_global_cpu_draw(arguments: Arguments) -> bool:
    values = [value.device if isinstance(value, Tensor) else value for value in arguments.values()]
    on_cpu = all(value.type == "cpu" for value in values if isinstance(value, torch.device))
    return on_cpu and arguments.get("generator") is None


@cache
def _find_generator_overload(operator: Operator) -> Operator | None:
    def get_signature(overload: Operator) -> dict[str, str]:
        return {argument.name: str(argument.type) for argument in overload._schema.arguments}

    expected = get_signature(operator) | {"generator": "Optional[Generator]"}
    packet = operator.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((overload for overload in overloads if get_signature(overload) == expected), None)


def _split_arguments(arguments: Arguments, member_count: int) -> list[Arguments]:
    """Each member's arguments, from those of a draw with a leading member axis."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    shapes = [tensor.shape for tensor in tensors.values()] or [arguments.get("size", ())]
    if any(list(shape[:1]) != [member_count] for shape in shapes):
        raise NotImplementedError("a random draw has no leading member axis")
    size = {"size": arguments["size"][1:]} if "size" in arguments else {}
    return [
        arguments | size | {name: tensor[index] for name, tensor in tensors.items()}
        for index in range(member_count)
    ]
