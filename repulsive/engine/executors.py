"""Running recorded calls: in TorchScript's interpreter if PyTorch has it, or in a Python loop."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from repulsive.engine.passes import Call, aten
from repulsive.engine.rng import Arguments, Operator

_ENUM_CODES = {torch.strided: 0, torch.contiguous_format: 0, torch.preserve_format: 1}


def compile_calls(calls: list[Call]) -> Callable[[], None]:
    """A function that has the effect of the calls. Both executors run the same kernels."""
    calls = [_use_out_overload(call) for call in calls]
    try:
        return _compile_torchscript(calls)
    except Exception:  # Its interface is private, and is being removed.
        return partial(_execute_in_python, calls)


def _execute_in_python(calls: list[Call]) -> None:
    for operator, arguments, targets in calls:
        results = operator(**arguments)
        for target, result in zip(
            targets, results if len(targets) > 1 else [results], strict=False
        ):
            if target is not None:
                target.copy_(result)


def _compile_torchscript(calls: list[Call]) -> Callable[[], None]:
    """The interpreter releases the GIL for a whole step, so threads run in parallel."""
    native: Any = torch._C
    graph, use_optimizations = native.Graph(), torch.jit.optimized_execution

    def insert_value(value: Any, expected_type: Any) -> Any:
        if isinstance(value, native.Value):
            return value
        if isinstance(value, torch.memory_format | torch.layout):
            return graph.insertConstant(_ENUM_CODES[value])
        if not isinstance(value, list | tuple):
            return graph.insertConstant(value)
        node = graph.create("prim::ListConstruct", [insert_value(item, None) for item in value])
        is_optional = isinstance(expected_type, torch.OptionalType)
        list_type = expected_type.getElementType() if is_optional else expected_type
        return graph.insertNode(node).output().setType(list_type)

    def insert_call(operator: Operator, arguments: Arguments) -> list[Any]:
        schema = operator._schema
        inputs = [
            insert_value(arguments.get(a.name, a.default_value), a.type) for a in schema.arguments
        ]
        node = graph.insertNode(graph.create(schema.name, inputs, len(schema.returns)))
        outputs = [
            out.setType(r.type) for out, r in zip(node.outputs(), schema.returns, strict=True)
        ]
        if node.schema() != str(schema):
            raise NotImplementedError(f"TorchScript does not find {schema}")
        return outputs

    for operator, arguments, targets in calls:
        for target, result in zip(targets, insert_call(operator, arguments), strict=False):
            if target is not None:
                insert_call(aten.copy_.default, {"self": target, "src": result})
    graph.registerOutput(graph.insertConstant(None))
    function = native._create_function_from_graph("step", graph)

    def execute() -> None:
        with use_optimizations(False):
            function()

    return execute


def _use_out_overload(call: Call) -> Call:
    """Afterwards ``results`` lists only the tensors into which the executor must copy."""
    operator, arguments, results = call
    if operator._schema.is_mutable:
        return Call(operator, arguments, [])
    overload, names = _find_out_overload(operator)
    if overload is None or any(result is None for result in results):
        return call
    return Call(overload, arguments | dict(zip(names, results, strict=True)), [])


@cache
def _find_out_overload(operator: Operator) -> tuple[Operator | None, list[str]]:
    """The overload that writes into given tensors, and the names of those arguments."""
    if "batch_norm" in operator.name():  # Its overload is wrong for one channel.
        return None, []
    expected = [(a.name, a.type) for a in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        outputs = [a for a in overload._schema.arguments if a.is_out]
        inputs = [(a.name, a.type) for a in overload._schema.arguments if not a.is_out]
        matches = inputs == expected and len(outputs) == len(operator._schema.returns)
        if outputs and matches and all(isinstance(a.type, torch.TensorType) for a in outputs):
            return overload, [a.name for a in outputs]
    return None, []
