"""A frozen module whose features all members share."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from repulsive.engine.initialization import alias_parameters, clone_module
from repulsive.engine.prediction import call_in_chunks
from repulsive.engine.trees import Tree, call_module, list_tensors, map_tensors
from repulsive.inputs import cast_floats, convert_tree


class Backbone(nn.Module):
    """A copy of ``module`` that is frozen, stays in eval mode, and shares its parameters' memory.

    Args:
        module: The user's module, which is never modified.
        like: A parameter of the heads. Floating features get its dtype.
    """

    like: Tensor

    def __init__(self, module: nn.Module, like: Tensor) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"backbone must be a torch.nn.Module; got {type(module).__name__}")
        self.module = clone_module(module, alias_parameters(module.parameters()))
        self.register_buffer(
            "like", torch.empty(0, dtype=like.dtype, device=like.device), persistent=False
        )
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tree:
        features = convert_tree("the backbone's output", self.module(*args, **kwargs))
        return cast_floats("the backbone's output", features, self.like)

    def compute_features(self, x: Tree, per_member: bool = False) -> Tree:
        """In batches of rows, unless the call is being compiled."""
        call = call_module if torch.compiler.is_compiling() else call_in_chunks
        if not per_member:
            return call(self, x)
        member_count = len(list_tensors(x)[0])
        features = call(self, map_tensors(lambda tensor: tensor.flatten(0, 1), x))
        return map_tensors(lambda tensor: tensor.unflatten(0, (member_count, -1)), features)

    def has_same_state(self, other: "Backbone") -> bool:
        own, others = (list(backbone.state_dict().values()) for backbone in (self, other))
        return len(own) == len(others) and all(
            a.is_set_to(b) or a.equal(b.to(a.device)) for a, b in zip(own, others, strict=True)
        )


class WithBackbone(nn.Module):
    """One member of an ensemble that has a backbone."""

    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head, self.training = backbone, head, head.training

    def forward(self, *args: Any, **kwargs: Any) -> Tree:
        return call_module(self.head, self.backbone(*args, **kwargs), copy=False)
