"""Each member's optimiser, and one optimiser over stacked parameters where that is equivalent."""

import copy
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.adam import adam

from repulsive.engine.fingerprint import Fingerprint

_ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD),
)
_SCALAR_STATE = {"step", "mu_product", "eta", "mu"}  # Their state that has no parameter's shape.


class FusedAdam:
    """PyTorch's fused AdamW without the ``Optimizer`` class, whose import takes a second."""

    def __init__(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters}]
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self.lr = torch.tensor(lr, dtype=torch.float64, device="cpu")  # A replay reads it anew.
        self.weight_decay = weight_decay

    def add_param_group(self, group: dict[str, Any]) -> None:
        self.param_groups.append(group)

    def step(self) -> None:
        parameters = [p for p in list_parameters(self) if p.grad is not None]
        if not parameters:
            return
        columns = zip(*map(self.get_kernel_arguments, parameters), strict=True)
        values, gradients, means, squares, steps = map(list, columns)
        adam(
            values, gradients, means, squares, [], steps, beta1=0.9, beta2=0.999, eps=1e-8,
            lr=self.lr if values[0].is_cpu else float(self.lr), weight_decay=self.weight_decay,
            decoupled_weight_decay=True, amsgrad=False, maximize=False,
            fused=not any(p.is_complex() for p in parameters),
        )  # fmt: skip
        for parameter, value in zip(parameters, values, strict=True):
            if value.dtype != parameter.dtype:
                _permute_to_memory_order(parameter, parameter).copy_(value)

    def get_kernel_arguments(self, parameter: Any) -> list[Tensor]:
        """Its values, gradient, moments and step count. The first call creates the state."""
        # Squared gradients underflow in float16.
        dtype = torch.float32 if parameter.dtype == torch.float16 else parameter.dtype
        if parameter not in self.state:
            state = {name: torch.zeros_like(parameter, dtype=dtype) for name in ("mean", "square")}
            self.state[parameter] = state | {"step": parameter.new_zeros((), dtype=torch.float32)}
        mean, square, step = self.state[parameter].values()
        tensors = parameter.detach(), parameter.grad.to_dense(), mean, square
        if parameter.is_contiguous() and parameter.dtype == dtype:
            return [*tensors, step]
        return [*(_permute_to_memory_order(t, parameter).to(dtype) for t in tensors), step]

    def state_dict(self) -> dict[str, Any]:
        parameters = enumerate(list_parameters(self))
        return {"state": {index: self.state[p] for index, p in parameters if p in self.state}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        parameters = list_parameters(self)
        self.state = {
            parameters[index]: {name: t.to(parameters[index].device) for name, t in state.items()}
            for index, state in saved["state"].items()
        }


@dataclass(frozen=True)
class OptimizerConfig:
    """The arguments ``optimizer`` and ``weight_decay`` of :func:`repulsive.fit`."""

    factory: Callable[..., optim.Optimizer] | None
    weight_decay: float | None

    def build(self, parameters: list[Tensor], lr: float | None) -> Any:
        """Settings that the factory does not accept are written into its parameter groups."""
        if self.factory is None:
            return FusedAdam(parameters, 1e-3 if lr is None else lr, self.weight_decay or 0.0)
        settings = {"lr": lr, "weight_decay": self.weight_decay}
        settings = {name: value for name, value in settings.items() if value is not None}
        accepted = {n: settings.pop(n) for n in list(settings) if _accepts(self.factory, n)}
        optimizer = self.factory(parameters, **accepted)
        groups = optimizer.param_groups
        if settings.get("weight_decay") and (len(groups) > 1 or "weight_decay" not in groups[0]):
            raise ValueError("optimizer must take weight_decay, and give it to the right groups")
        default_lr = optimizer.defaults.get("lr") or 1
        for group in groups:
            group |= settings | ({"lr": lr * group["lr"] / default_lr} if "lr" in settings else {})
        return optimizer


class MemberOptimizer:
    """Wraps an optimiser, so that each group has the rate that the factory would give it."""

    def __init__(
        self, network: nn.Module, config: OptimizerConfig, lr: float | None, saved: Any = None
    ) -> None:
        """``saved`` is an earlier result of :meth:`state_dict`."""
        self.network, parameters = network, list(network.parameters())
        trainable = [index for index, p in enumerate(parameters) if p.requires_grad]
        self.index_groups: list[list[int]] = list(saved["indices"]) if saved else [trainable]
        first, *unfrozen = ([parameters[i] for i in group] for group in self.index_groups)
        self.build = partial(config.build, list[Tensor](first))
        self.lr = saved["lr"] if saved else 1.0 if lr == 0 else lr  # Some optimisers refuse 0.
        self.inner = self.build(self.lr)
        self.lr_maps: list[tuple[float, float]] = saved["lr_maps"] if saved else []
        self.is_iterative = isinstance(self.inner, optim.LBFGS)  # It calls the loss many times.
        self.has_frozen = sum(map(len, self.index_groups)) < len(parameters)
        for group in unfrozen:
            self.inner.add_param_group({"params": group})
        if saved:
            self.inner.load_state_dict(copy.deepcopy(saved["inner"]))

    def state_dict(self) -> dict[str, Any]:
        state = {"indices": self.index_groups, "lr": self.lr, "lr_maps": self.lr_maps}
        return copy.deepcopy(state | {"inner": self.inner.state_dict()})

    def set_lr(self, lr: float | None) -> None:
        if lr is None or lr == self.lr:
            return
        if isinstance(self.inner, FusedAdam):
            self.inner.lr.fill_(lr)
        else:
            self.lr_maps = self.lr_maps or self._measure_lr_maps()
            maps = chain(self.lr_maps, repeat((0.0, 1.0)))
            for group, (offset, slope) in zip(self.inner.param_groups, maps, strict=False):
                group["lr"] = offset + slope * lr
        self.lr = lr

    def step(self, terms: Tensor, closure: Callable[[], Tensor]) -> None:
        """The gradients of the loss's ``terms`` are in place. ``closure`` computes them again."""
        inner = self.inner
        if type(inner) in (*_ELEMENTWISE, FusedAdam) or not _accepts(inner.step, "closure"):
            inner.step()
            return
        parameters = list_parameters(inner)
        initial = [parameter.detach().clone() for parameter in parameters]

        def reevaluate() -> Tensor:
            is_unchanged = initial and all(map(torch.equal, parameters, initial))
            initial.clear()
            return terms.sum() if is_unchanged else closure()

        inner.step(reevaluate)

    def add_unfrozen_parameters(self) -> None:
        if not self.has_frozen:
            return
        known, parameters = set(chain(*self.index_groups)), list(self.network.parameters())
        if added := [i for i, p in enumerate(parameters) if p.requires_grad and i not in known]:
            self.index_groups.append(added)
            lr = {} if self.lr is None else {"lr": self.lr}
            self.inner.add_param_group({"params": [parameters[i] for i in added]} | lr)

    def copy_state_from(self, stacked: "MemberOptimizer", index: int) -> None:
        """Take this member's slice of the state of :func:`stack_optimizers`."""
        self.lr_maps = stacked.lr_maps
        self.set_lr(stacked.lr)
        for own, whole in zip(*map(list_parameters, (self.inner, stacked.inner)), strict=True):
            if whole in stacked.inner.state:
                self.inner.state[own] = {
                    name: (t if name in _SCALAR_STATE else t[index]).contiguous().clone()
                    for name, t in stacked.inner.state[whole].items()
                }

    def _measure_lr_maps(self) -> list[tuple[float, float]]:
        """Each group's learning rate as an affine function of ``lr``: an offset and a slope."""
        rates = [group["lr"] for group in self.inner.param_groups]
        if len(rates) == 1 if self.lr is None else set(rates) == {self.lr}:
            return [(0.0, 1.0)]
        at_1, at_2 = ([group["lr"] for group in self.build(lr).param_groups] for lr in (1.0, 2.0))
        return [(2 * one - two, two - one) for one, two in zip(at_1, at_2, strict=True)]


def list_parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def stack_optimizers(
    optimizers: Sequence[MemberOptimizer], stacks: dict[int, Tensor]
) -> MemberOptimizer:
    """One optimiser for ``stacks``, whose keys are the ids of the first member's parameters."""
    first, stacked = optimizers[0], copy.copy(optimizers[0])
    stacked.inner = inner = copy.copy(first.inner)
    inner.param_groups = [
        group | {"params": [stacks[id(p)] for p in group["params"]]}
        for group in first.inner.param_groups
    ]
    inner.state = copy.copy(first.inner.state)
    inner.state.clear()
    for parameters in zip(*(list_parameters(each.inner) for each in optimizers), strict=True):
        states = [o.inner.state.get(p) for o, p in zip(optimizers, parameters, strict=True)]
        if states[0]:
            whole = stacks[id(parameters[0])]
            inner.state[whole] = {
                name: tensor.clone()
                if name in _SCALAR_STATE
                else torch.empty_like(whole, dtype=tensor.dtype).copy_(
                    torch.stack([state[name] for state in states])
                )
                for name, tensor in states[0].items()
            }
    return stacked


def find_optimizer_obstacle(optimizers: Sequence[MemberOptimizer]) -> str:
    """Why the optimisers must run as the user made them, or ""."""
    first = optimizers[0].inner
    if isinstance(first, FusedAdam):
        return ""
    if any(type(each.inner) not in _ELEMENTWISE for each in optimizers):
        return f"{type(first).__name__} is not known to be an element-wise optimizer"
    if any(_has_hooks(each.inner) for each in optimizers):
        return "the optimizer has hooks or a scheduler"
    fingerprints = [
        Fingerprint({"groups": each.inner.param_groups}, each.network.parameters())
        for each in optimizers
    ]
    if any(own.opaque or own.find_difference(fingerprints[0]) for own in fingerprints):
        return "the members' optimizers differ, or have settings that are not scalars"
    # If it outlives this reference, the user holds another, and may modify it between steps.
    reference = weakref.ref(optimizers[-1].inner)
    optimizers[-1].inner = copy.copy(optimizers[-1].inner)
    if original := reference():
        optimizers[-1].inner = original
        return "the optimizer is still referenced by the code that created it"
    return ""


def _accepts(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _has_hooks(optimizer: optim.Optimizer) -> bool:
    attributes = vars(optimizer) | vars(sys.modules[optim.Optimizer.__module__])
    tables = [v for name, v in attributes.items() if "_hooks" in name and isinstance(v, dict)]
    return any(tables) or "step" in vars(optimizer)


def _permute_to_memory_order(tensor: Tensor, like: Tensor) -> Tensor:
    """The fused kernel would otherwise copy every tensor that is stored transposed."""
    return tensor.detach().permute(sorted(range(like.ndim), key=like.stride, reverse=True))
