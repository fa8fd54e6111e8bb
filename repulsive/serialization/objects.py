"""The codec of agents and estimators: an object tree as a JSON description and named tensors.

None, numbers and strings describe themselves. Any other value is a list that starts with a tag.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from repulsive.agents import spaces
from repulsive.ensemble import Ensemble
from repulsive.models import mlp
from repulsive.serialization.container import FilePath
from repulsive.serialization.ensembles import decode_record, encode_record
from repulsive.serialization.names import SAVED_CLASSES, find_saved_name

type Description = bool | int | float | str | np.generic | list[Any] | None
_ACTIVATIONS = {"ReLU": nn.ReLU, "SiLU": nn.SiLU}


class EnsembleOwner(Protocol):
    """An object that can rebuild the members of the ensembles in its state."""

    def maker(self, name: str) -> Callable[[], nn.Module]:
        """Return the factory of the ensemble with this attribute name or dictionary key."""


@dataclass
class Encoder:
    """Describes objects, and collects their arrays in ``tensors``.

    Attributes:
        mlps_only: Whether every ensemble member is a float64 ``mlp`` of which only the predictions
            matter. Such members are saved as bare weights, and need no :class:`EnsembleOwner`.
    """

    mlps_only: bool = False
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def encode(self, value: object) -> Description:
        cls, key = type(value), str(len(self.tensors))
        match value:
            case None | int() | float() | str() | np.generic():
                return value
            case np.ndarray() | Tensor():
                self.tensors[key] = torch.from_numpy(np.asarray(value).copy())
                return ["array", key]
            case list() | tuple() if cls in (list, tuple):
                return [cls.__name__, *map(self.encode, value)]
            case dict() if cls in (dict, Counter):
                return [cls.__name__, *map(self.encode, value.items())]
            case Space():
                return ["space", spaces.described(value)]
            case np.random.Generator():
                return ["generator", value.bit_generator.state]
            case Ensemble() if self.mlps_only:
                return ["mlps", *map(self._encode_mlp, value.members)]
            case Ensemble():
                description, tensors = encode_record(value.to_record())
                self.tensors |= {f"{key}/{name}": tensor for name, tensor in tensors.items()}
                return ["ensemble", key, description]
        if saved_name := find_saved_name(cls):
            entry = SAVED_CLASSES[saved_name]
            arguments = self._encode_fields(value, entry.map_fields(entry.arguments))
            state = self._encode_fields(value, entry.map_fields(entry.state))
            return ["object", saved_name, arguments, state]
        if _is_code(value):
            return ["code"]
        raise TypeError(f"cannot save a model that holds a value of type {cls.__name__}")

    def _encode_fields(self, value: object, names: dict[str, str]) -> dict[str, Description]:
        return {
            saved_name: self.encode(getattr(value, name))
            for saved_name, name in names.items()
            if hasattr(value, name)  # Some state exists only after training.
        }

    def _encode_mlp(self, network: nn.Module) -> Description:
        _, *later_layers = network.children()
        activation = type(later_layers[0]).__name__ if later_layers else None
        weights = [parameter.detach() for parameter in network.parameters()]
        if all(tensor.float().double().equal(tensor) for tensor in weights):
            weights = [tensor.float() for tensor in weights]
        return [activation, *map(self.encode, weights)]


@dataclass
class Decoder:
    """Rebuilds objects from the file at ``path``. It builds no class outside ``SAVED_CLASSES``."""

    path: FilePath
    tensors: dict[str, Tensor]

    def decode(
        self, description: Any, name: str, like: object = None, owner: EnsembleOwner | None = None
    ) -> Any:
        """Rebuild the value of the field ``name``.

        Args:
            description: What :meth:`Encoder.encode` returned.
            name: The field's current name, or its dictionary key.
            like: The same field of the user's agent, which supplies any code.
            owner: The object whose state holds the field.
        """
        match description:
            case ["array", key]:
                return self.tensors[key].numpy()
            case ["list" | "tuple" as tag, *items]:
                values = [self.decode(item, name) for item in items]
                return values if tag == "list" else tuple(values)
            case ["dict" | "Counter" as tag, *items]:
                mapping: dict[Any, Any] = {} if tag == "dict" else Counter()
                for _, encoded_key, item in items:
                    key = self.decode(encoded_key, name)
                    mapping[key] = self.decode(item, key, owner=owner)
                return mapping
            case ["space", space]:
                return spaces.rebuilt(space)
            case ["generator", state]:
                generator = np.random.default_rng()
                generator.bit_generator.state = state
                return generator
            case ["mlps", *members]:
                return Ensemble(
                    _build_mlp(activation, [self.tensors[key] for _, key in weights])
                    for activation, *weights in members
                )
            case ["ensemble", key, ensemble] if owner is not None:
                tensors, make = self._select_tensors(key), owner.maker(name)
                return Ensemble.from_record(decode_record(ensemble, tensors, self.path, make))
            case ["object", saved_name, arguments, state] if saved_name in SAVED_CLASSES:
                return self._build_object(saved_name, arguments, state, like)
            case ["code"] if _is_code(like):
                return like
            case ["code"]:
                raise ValueError(
                    f"the agent in {self.path} was given your own {name}, and files hold no code. "
                    "Pass an agent that was made the same way: load_agent(path, like=agent)"
                )
            case ["object", unknown, *_] | [unknown, *_]:
                raise ValueError(f"cannot load {self.path}: unknown serialized type {unknown!r}")
        return description

    def _select_tensors(self, key: str) -> dict[str, Tensor]:
        prefix = f"{key}/"
        return {n.removeprefix(prefix): t for n, t in self.tensors.items() if n.startswith(prefix)}

    def _build_object(
        self,
        saved_name: str,
        arguments: dict[str, Description],
        state: dict[str, Description],
        like: object,
    ) -> object:
        entry = SAVED_CLASSES[saved_name]
        keywords = {
            name: self.decode(arguments[key], name, getattr(like, name, None))
            for key, name in entry.map_fields(entry.arguments).items()
            if key in arguments
        }
        instance = entry.resolve_class()(**keywords)
        for key, name in entry.map_fields(entry.state).items():
            if key in state:
                setattr(instance, name, self.decode(state[key], name, owner=instance))
        return instance


def _is_code(value: object) -> bool:
    """Whether ``value`` is a function, or a method with an ``apply``."""
    return callable(value) or hasattr(value, "apply")


def _build_mlp(activation: str, weights: list[Tensor]) -> nn.Module:
    """Build a float64 ``mlp`` from each layer's weight and bias."""
    *hidden, output_count = (len(bias) for bias in weights[1::2])
    make_activation = _ACTIVATIONS[activation] if hidden else nn.Identity
    with torch.device("meta"):  # Initialisation must not consume random numbers.
        network = mlp(weights[0].shape[1], output_count, hidden, activation=make_activation)
    state = zip(network.state_dict(), weights, strict=True)
    network.load_state_dict({name: tensor.double() for name, tensor in state}, assign=True)
    return network
