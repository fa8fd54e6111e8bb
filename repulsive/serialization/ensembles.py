"""Ensembles in files. A file holds no code, so the user's ``make`` rebuilds the networks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repulsive.backbone import Backbone
from repulsive.engine.initialization import (
    METHOD_SEED_OFFSET,
    NetworkFactory,
    find_shared_frozen_parameters,
    use_member_seed,
)
from repulsive.engine.member import TrainingModes, get_first_parameter, get_state_tensors
from repulsive.engine.rng import (
    preserve_global_generators,
    seed_global_generators,
    use_constant_samples,
)
from repulsive.engine.trees import call_module, flatten_rows, list_tensors
from repulsive.inputs import cast_floats
from repulsive.metadata import History, InputSpec, TrainingMetadata, TrainingPath
from repulsive.models import WithPrior
from repulsive.serialization import container
from repulsive.serialization.container import FilePath

type Make = Callable[[], nn.Module]
type Tensors = dict[str, Tensor]

_FILE_TYPE, _VERSION = "Ensemble", 2
_USER_CLASS = "your own"  # Users may rename their classes, so those are checked by their outputs.


@dataclass
class EnsembleRecord:
    """The parts of an ensemble."""

    networks: list[nn.Module]
    backbone: Backbone | None
    history: History
    draws: Tensors
    training_path: TrainingPath
    metadata: TrainingMetadata


def save_record(record: EnsembleRecord, path: FilePath) -> None:
    container.write(path, _FILE_TYPE, _VERSION, *encode_record(record))


def load_record(
    path: FilePath, make: Make, make_prior: Make | None, backbone: nn.Module | None
) -> EnsembleRecord:
    saved = container.read(path, _FILE_TYPE, _VERSION)
    return decode_record(saved.description, saved.tensors, path, make, make_prior, backbone)


def encode_record(record: EnsembleRecord) -> tuple[dict[str, Any], Tensors]:
    """A description for JSON, and tensors by name. Shared parameters are stored with member 0."""
    metadata, networks = record.metadata, record.networks
    tensors = {f"history/{name}": tensor for name, tensor in vars(record.history).items()}
    tensors |= {f"draws/{name}": tensor for name, tensor in record.draws.items()}
    frozen = set(map(id, find_shared_frozen_parameters(networks)))
    first_state = networks[0].state_dict(keep_vars=True)
    members = []
    for index, network in enumerate(networks):
        state = network.state_dict(keep_vars=True).items() if index else ()
        shared = [name for name, t in state if id(t) in frozen and t is first_state.get(name)]
        specs = metadata.features or metadata.inputs
        members.append(_encode_network(network, str(index), specs, tensors) | {"shared": shared})
        for name in shared:
            del tensors[f"{index}/state/{name}"]
    backbone = record.backbone and _encode_network(
        record.backbone, "backbone", metadata.inputs, tensors
    )
    description = {"metadata": metadata.to_dict(), "path": record.training_path}
    return description | {"members": members, "backbone": backbone}, tensors


def decode_record(
    description: dict[str, Any],
    tensors: Tensors,
    path: FilePath,
    make: Make,
    make_prior: Make | None = None,
    backbone: nn.Module | None = None,
) -> EnsembleRecord:
    """The inverse of :func:`encode_record`. ``path`` is for error messages."""
    description = _upgrade_version_1(description) if "origin" in description else description
    if (description["backbone"] is None) != (backbone is None):
        advice = "with a backbone: pass" if backbone is None else "without a backbone: leave out"
        raise ValueError(f"{path} was trained {advice} backbone=")
    groups: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        *group, rest = name.split("/", 1 if name.startswith(("history/", "draws/")) else 2)
        groups.setdefault("/".join(group), {})[rest] = tensor
    metadata, factory = TrainingMetadata.from_dict(description["metadata"]), NetworkFactory(make)
    networks: list[nn.Module] = []
    for index, saved in enumerate(description["members"]):
        # With its original seed, make repeats whatever it drew that is not in a tensor.
        generator = torch.Generator().manual_seed(
            metadata.seeds[index] if metadata.seeds else index
        )
        with preserve_global_generators(factory.device), use_member_seed(generator, factory.device):
            network = factory()
        prior_count = _count_priors(saved["layers"])
        with (
            preserve_global_generators(factory.device),
            use_member_seed(generator, factory.device, METHOD_SEED_OFFSET),
        ):
            while _count_priors(_describe_layers(network)) < prior_count:
                network = WithPrior(network, (make_prior or factory)(), 0)
        state = groups.setdefault(f"{index}/state", {})
        state |= {name: groups["0/state"][name] for name in saved["shared"]}
        try:
            _detach_shared_parameters(
                network, state, list(factory.frozen.values()), is_first=not index
            )
            _decode_network(
                network, saved, str(index), metadata.features or metadata.inputs, groups
            )
        except (RuntimeError, ValueError) as error:
            hint = " For a prior with a make of its own, pass make_prior." if prior_count else ""
            raise ValueError(
                f"make does not build member {index} of {path}: {str(error).rstrip('.')}.{hint}"
            ) from error
        networks.append(network)
    frozen = None if backbone is None else Backbone(backbone, get_first_parameter(networks[0]))
    if frozen:
        try:
            _detach_shared_parameters(
                frozen, groups.get("backbone/state", {}), list(frozen.parameters()), True
            )
            _decode_network(frozen, description["backbone"], "backbone", metadata.inputs, groups)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"backbone is not that of {path}: {error}") from error
    history, training_path = History(**groups["history"]), TrainingPath(*description["path"])
    return EnsembleRecord(
        networks, frozen, history, groups.get("draws", {}), training_path, metadata
    )


def _upgrade_version_1(description: dict[str, Any]) -> dict[str, Any]:
    origin = description["origin"]
    spec = [None, origin["row"], "int64" if origin["integers"] else "float32"]
    metadata = {
        "seeds": origin["seeds"],
        "step_count": origin["steps"],
        "eval_layers": origin["frozen"],
        "columns": origin["columns"],
        "target_columns": origin["targets"],
        "inputs": [] if origin["row"] is None else [spec],
        "features": [],
    }
    members = [member | {"shared": []} for member in description["members"]]
    return {"metadata": metadata, "path": description["path"], "members": members, "backbone": None}


def _encode_network(
    network: nn.Module, prefix: str, specs: list[InputSpec], tensors: Tensors
) -> dict[str, Any]:
    """Adds its tensors to ``tensors``, and returns its description."""
    state, extra_state = _separate_tensors(network.state_dict())
    transient = {name: t for name, t in network.named_buffers() if name not in state}
    attributes, numbers = _separate_tensors(_list_attributes(network, builtin=False) | transient)
    tensors |= {f"{prefix}/state/{name}": tensor for name, tensor in state.items()}
    tensors |= {f"{prefix}/loose/{name}": tensor for name, tensor in attributes.items()}
    # Outputs that depend on NumPy's or Python's generator could differ on another machine.
    first, second = (_compute_test_outputs(network, specs, seed) for seed in range(2))
    if first is not None and second is not None and first.equal(second):
        tensors[f"{prefix}/check/answers"] = first
    settings = _separate_tensors(_list_attributes(network, builtin=True))[1]
    return {
        "layers": _describe_layers(network),
        "extra": extra_state,
        "numbers": numbers,
        "settings": settings,
    }


def _decode_network(
    network: nn.Module,
    saved: dict[str, Any],
    prefix: str,
    specs: list[InputSpec],
    groups: dict[str, Tensors],
) -> None:
    state, attributes, check = (
        groups.get(f"{prefix}/{g}", {}) for g in ("state", "loose", "check")
    )
    layers = _describe_layers(network)
    for name in saved["layers"] | layers:
        if (actual := layers.get(name)) != (expected := saved["layers"].get(name)):
            raise ValueError(
                f"its layer {name!r} is {actual or 'missing'}, not {expected or 'absent'}"
            )
    for name, tensor in get_state_tensors(network).items():  # The fit may have had another dtype.
        if name in state:
            tensor.data = tensor.data.to(state[name].dtype)
    current = network.state_dict(keep_vars=True).items()
    sparse = {name: t for name, t in current if isinstance(t, Tensor) and t.layout != torch.strided}
    network.load_state_dict(sparse | state | saved["extra"])
    _assign_attributes(network, attributes | saved["numbers"])
    if check and not _are_outputs_close(_compute_test_outputs(network, specs, 0), check["answers"]):
        raise ValueError("it has the right shapes, but computes another function")
    _assign_attributes(
        network, saved["settings"]
    )  # Some affect only training, like a dropout rate.


def _detach_shared_parameters(
    network: nn.Module, state: Tensors, shared: list[Any], is_first: bool
) -> None:
    """Loading other values must not write into the user's memory, or into earlier members'."""
    identities = set(map(id, shared))
    for name, parameter in list(network.named_parameters(remove_duplicate=False)):
        if id(parameter) in identities and name in state and not state[name].equal(parameter.cpu()):
            if is_first:
                parameter.data = parameter.data.clone()
            else:
                _assign_attributes(network, {name: nn.Parameter(parameter.data.clone(), False)})


def _assign_attributes(network: nn.Module, values: dict[str, Any]) -> None:
    device = get_first_parameter(network).device
    for path, value in values.items():
        owner, _, name = path.rpartition(".")
        layer = network.get_submodule(owner)
        if isinstance(getattr(layer, name, None), np.ndarray):
            value = value.numpy()
        setattr(layer, name, value.to(device) if isinstance(value, Tensor) else value)


def _list_attributes(network: nn.Module, builtin: bool) -> dict[str, Any]:
    """The arrays and numbers in PyTorch's layers, or in all others: ``state_dict`` omits them."""
    attributes: dict[str, Any] = {}
    for path, layer in network.named_modules():
        for name, value in vars(layer).items() if _is_builtin(layer) == builtin else ():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = torch.tensor(value.copy())
            is_number = isinstance(value, int | float) and not isinstance(value, Enum)
            if name != "training" and (is_number or isinstance(value, Tensor)):
                attributes[f"{path}.{name}".lstrip(".")] = value
    return attributes


def _separate_tensors(values: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """The tensors, and the rest. Sparse constants, like a graph's edges, are left to ``make``."""
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    saved = {name: t for name, t in tensors.items() if t.layout == torch.strided or t.requires_grad}
    return saved, {name: value for name, value in values.items() if name not in tensors}


def _describe_layers(network: nn.Module) -> dict[str, str]:
    return {
        name: type(layer).__name__.removeprefix("Lazy")
        if _is_builtin(layer) or isinstance(layer, WithPrior)
        else _USER_CLASS
        for name, layer in network.named_modules()
    }


def _is_builtin(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.")


def _count_priors(layers: dict[str, str]) -> int:
    return list(layers.values()).count(WithPrior.__name__)


def _compute_test_outputs(network: nn.Module, specs: list[InputSpec], seed: int) -> Tensor | None:
    """The flattened outputs at four synthetic rows, if the network takes them."""
    inputs = {}
    for key, row_shape, dtype_name in specs:
        values = torch.arange(4 * math.prod(row_shape), dtype=torch.float64).mul(1.7).sin()
        dtype = getattr(torch, dtype_name)
        inputs[key] = (2 * values if dtype.is_floating_point else (values > 0).to(dtype)).view(
            4, *row_shape
        )
    x = inputs[None] if None in inputs else tuple(inputs.values()) if 0 in inputs else inputs
    like, modes = get_first_parameter(network), TrainingModes([network])
    seeding = seed_global_generators(seed, like.device)
    try:
        with modes.use_eval_mode(), seeding, use_constant_samples([]), torch.no_grad():
            outputs = list_tensors(call_module(network, cast_floats("x", x, like)))
            return torch.cat(list(map(flatten_rows, outputs)), 1).cpu().nan_to_num()
    except Exception:  # The rows may lie outside the network's domain.
        return None


def _are_outputs_close(actual: Tensor | None, expected: Tensor) -> bool:
    if actual is None or actual.shape != expected.shape:
        return False
    tolerance = max(torch.finfo(expected.dtype).eps ** 0.5, 1e-3) * (
        1 + float(expected.abs().max())
    )
    return bool((actual - expected).abs().max() <= tolerance)
