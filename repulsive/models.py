"""Ordinary single networks. Nothing here knows about ensembles."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from repulsive.engine.trees import Tree, map_tensors


class FixedDropout(nn.Module):
    """Dropout that keeps one mask for all inputs in eval mode (the paper's appendix A).

    It trains like ``nn.Dropout``. In eval mode the network is one smooth sampled function.

    Args:
        rate: The probability of dropping a unit.
        shape: The shape of one row of the input, such as ``64`` or ``(3, 13, 13)``.
    """

    mask: Tensor

    def __init__(self, rate: float, shape: int | Sequence[int]) -> None:
        super().__init__()
        if not 0 <= rate < 1:
            raise ValueError(f"the dropout rate must lie in [0, 1); got {rate}")
        self.rate = rate
        self.register_buffer("mask", (torch.rand(shape) >= rate) / (1 - rate))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self.rate) if self.training else x * self.mask


class WithPrior(nn.Module):
    """A trainable network plus ``scale`` times a frozen one."""

    def __init__(self, network: nn.Module, prior: nn.Module, scale: float) -> None:
        super().__init__()
        self.network = network
        self.prior = prior.eval()
        for parameter in prior.parameters():
            parameter.requires_grad = False  # Unlike requires_grad_, this suits lazy layers too.
        self.register_buffer("scale", torch.tensor(float(scale), dtype=torch.float64))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tree:
        outputs = self.network(*args, **kwargs), self.prior(*args, **kwargs)
        return map_tensors(lambda trained, prior: trained + self.scale * prior, *outputs)


def mlp(
    inputs: int,
    outputs: int,
    hidden: Sequence[int] = (64, 64),
    *,
    activation: Callable[[], nn.Module] = nn.ReLU,
    dropout: float = 0.0,
    fixed_mask: bool = False,
) -> nn.Sequential:
    """A multilayer perceptron, ``(rows, inputs) -> (rows, outputs)``.

    Args:
        inputs: The number of input columns.
        outputs: The number of output columns.
        hidden: The widths of the hidden layers.
        activation: Makes the activation that follows each hidden layer.
        dropout: The dropout rate after each hidden layer.
        fixed_mask: Use :class:`FixedDropout`, which keeps a mask in eval mode.
    """
    widths = [inputs, *hidden]
    if min(*widths, outputs) < 1:
        raise ValueError(f"every layer needs at least one unit; got {[*widths, outputs]}")
    layers: list[nn.Module] = []
    for fan_in, width in pairwise(widths):
        layers += [nn.Linear(fan_in, width), activation()]
        if dropout:
            layers.append(FixedDropout(dropout, width) if fixed_mask else nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


class Sine(nn.Module):
    """The sine, as an activation."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


def build_fourier_mlp(inputs: int, frequency: float, width: int = 64) -> nn.Sequential:
    """A network with one output whose first layer is random Fourier features.

    An MLP is slow to learn narrow features. This one can rise in a gap of about
    ``3 / frequency`` between data.
    """
    features = nn.Linear(inputs, width)
    nn.init.normal_(features.weight, std=frequency)
    nn.init.uniform_(features.bias, -torch.pi, torch.pi)
    return nn.Sequential(features, Sine(), *mlp(width, 1, (width // 2,)))
