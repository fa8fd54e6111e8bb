"""One member's training problem: the object that a method modifies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repulsive.engine.trees import Tree, list_tensors

type ErrorFunction = Callable[[Tree, Tree], Tensor]
type NamedTensors = dict[str, Tree]


@dataclass
class Penalty:
    """A term that a method adds to one member's loss, by appending it to ``member.penalties``.

    Args:
        formula: ``(tensors, outputs, parameters) -> scalar``, written for one member. ``outputs``
            are the network's outputs at ``tensors["points"]`` if that entry exists, and at the
            batch otherwise. ``parameters`` are the trainable ones, by name. Members can be batched
            if they all have the same function.
        tensors: Every value in the formula that differs between members, by name. Training copies
            them to the network's device and dtype, and ``formula`` may update them in place.
        redraw: Given a number of steps, returns new values for some of ``tensors``, with a leading
            step axis.
        draws: The names of the tensors that the ensemble keeps in its ``draws``.
        diagnose: Given every member's ``tensors`` and the penalty's history, ``(members, steps)``,
            returns the text of an :class:`IdleWarning`, or ``""``.
    """

    formula: Callable[[NamedTensors, Tree, dict[str, Tensor]], Tensor]
    tensors: NamedTensors = field(default_factory=dict)
    redraw: Callable[[int], NamedTensors] | None = None
    draws: Sequence[str] = ()
    diagnose: Callable[[list[NamedTensors], Tensor], str] | None = None

    def __post_init__(self) -> None:
        if missing := [name for name in self.draws if name not in self.tensors]:
            raise ValueError(f"draws names {missing}, but tensors has only {list(self.tensors)}")


@dataclass
class Member:
    """What a method's ``apply`` receives. It may change ``network``, ``weights`` and ``penalties``.

    Attributes:
        index: The member's index in the ensemble.
        count: The size of the ensemble.
        rng: Its NumPy generator, determined by the seed and ``index``.
        network: The module to train.
        x: The network's inputs, ``(rows, ...)``. With a backbone, these are its features.
        y: The targets, ``(rows, ...)``.
        weights: The rows' weights, ``(rows,)``. Only their ratios matter.
        penalties: The :class:`Penalty` terms that are added to the weighted error.
    """

    index: int
    count: int
    rng: np.random.Generator
    batch_rng: np.random.Generator  # Separate, so that methods do not change the minibatches.
    generator: torch.Generator  # For the initial weights, and then for dropout.
    make: Callable[[], nn.Module]
    network: nn.Module
    error: ErrorFunction
    encode: Callable[..., Tree]  # From data like the user's x to the network's inputs.
    x: Tree = None
    y: Tree = None
    weights: Tensor = field(default_factory=lambda: torch.empty(0))
    penalties: list[Penalty] = field(default_factory=list)
    backbone: nn.Module | None = None
    cache: dict[Any, Any] = field(default_factory=dict)  # One dict for all members.
    columns: list[str] | None = None  # Of x, if it was a data frame.
    is_streaming: bool = False  # Whether x is only the latest batch of a Trainer.
    previous_draws: NamedTensors | None = None  # None unless a trained member is trained further.
    penalized_names: set[str] = field(default_factory=set)  # Trainable when training began.


def get_trainable_parameters(network: nn.Module) -> dict[str, Tensor]:
    """By name. Tied weights appear once."""
    return {name: p for name, p in network.named_parameters() if p.requires_grad}


def get_first_parameter(network: nn.Module) -> Tensor:
    """A tensor that has the floating dtype and the device in which the network computes."""
    return next(t for t in chain(network.parameters(), network.buffers()) if t.is_floating_point())


def get_state_tensors(network: nn.Module) -> dict[str, Tensor]:
    """All parameters and buffers, by name."""
    return dict(chain(network.named_parameters(), network.named_buffers()))


def list_mutable_tensors(member: Member) -> list[Tensor]:
    """Its buffers and its penalties' tensors, which a forward pass may update in place."""
    modules = [m for m in (member.network, member.error) if isinstance(m, nn.Module)]
    buffers = [buffer for module in modules for buffer in module.buffers()]
    return buffers + [t for penalty in member.penalties for t in list_tensors(penalty.tensors)]


class TrainingModes:
    """Switches networks between eval mode and the modes that their layers have now."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        layers = [layer for network in networks for layer in network.modules()]
        self.flags = [(vars(layer), layer.training) for layer in layers]
        # Calling train() on every layer would take longer than a step.
        self.overriding = [layer for layer in layers if type(layer).train is not nn.Module.train]

    def set_training(self, training: bool) -> None:
        for layer in self.overriding:
            layer.train(training)
        for attributes, flag in self.flags:
            attributes["training"] = training and flag

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        try:
            self.set_training(False)
            yield
        finally:
            self.set_training(True)
