"""Each method, as a change to one member's training problem."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from repulsive.backbone import Backbone, WithBackbone
from repulsive.engine.initialization import Method, alias_parameters, clone_module
from repulsive.engine.member import (
    Member,
    NamedTensors,
    Penalty,
    get_first_parameter,
    get_trainable_parameters,
)
from repulsive.engine.trees import (
    Tree,
    call_module,
    flatten_rows,
    index_tensors,
    list_tensors,
    map_tensors,
)
from repulsive.ensemble import Ensemble
from repulsive.inputs import cast_floats
from repulsive.losses import similarity_loss
from repulsive.models import WithPrior
from repulsive.sampling import FromFunction, LogUniform, Points, Uniform
from repulsive.validation import (
    check_count,
    check_positive,
    convert_array,
    convert_finite,
    get_member_value,
    reorder_columns,
)

type Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
type Transform = Callable[[Tree], Tensor]
Setting = float | Sequence[float] | np.ndarray
_PAPER_BANDWIDTH = LogUniform(1e-3, 10**-0.5)
_NEGLIGIBLE = 0.005  # A similarity this close to 0 or 1 has almost no gradient.


class IdleWarning(UserWarning):
    """Repulsion never acted in a fit, so the members are as if they had none."""


@dataclass
class Repulsive:
    """Repel each member from a reference function at some points (Equation 1).

    The defaults are those of the paper's 1D experiment, and suit targets of order 1.

    Args:
        reference: A fitted ensemble with one member, or with one for each new member; or any
            module or function that takes the network's inputs and returns outputs like its own.
            With a backbone, those inputs are the features.
        points: Where to repel: :class:`NearData`, :class:`InBox`, :class:`FromPool`, or a function
            from a count to that many rows like those of ``x``. The seed determines what it draws
            from the global generators.
        n_points: The number of repulsive points for each member.
        weight: The factor of the repulsion term (the paper's lambda): one number, or one for each
            member.
        bandwidth: How far to repel, in the units of the outputs (the paper's sigma): one number,
            one for each member, or a distribution. By default, log-uniform from 0.001 to 0.32.
        redraw: Draw new points for every step, instead of once.
        transform: Maps both functions' outputs to the tensor to compare, as ``lambda out: out[0]``
            selects a mean. For classes, pass ``torch.nn.Softmax(-1)`` and a bandwidth near 0.5:
            repelling logits mostly shifts them all, which changes no probability.
        kernel: ``(outputs, reference_outputs, bandwidth) -> similarity of each point``, where both
            outputs are ``(points, outputs)``. By default, the Gaussian of :func:`similarity_loss`.
    """

    reference: Callable[..., Tree]
    points: Points | Callable[[int], Tree]
    _: KW_ONLY
    n_points: int = 20
    weight: Setting = 3e-3
    bandwidth: Setting | Uniform = _PAPER_BANDWIDTH
    redraw: bool = False
    transform: Transform | None = None
    kernel: Kernel | None = None

    def __post_init__(self) -> None:
        if not callable(self.reference):
            raise TypeError("reference must be a fitted ensemble, a module or a function")
        if isinstance(self.points, type) or not (
            hasattr(self.points, "sampler") or callable(self.points)
        ):
            raise TypeError(
                "points must be NearData(...), InBox(...), FromPool(...) or a function of a count; "
                f"got {type(self.points).__name__}. Wrap an array in FromPool"
            )
        for name, function in ("transform", self.transform), ("kernel", self.kernel):
            if function is not None and (not callable(function) or isinstance(function, type)):
                raise TypeError(f"{name} must be a function or a module instance; got {function!r}")
        check_count("n_points", self.n_points)
        check_positive("weight", self.weight, or_zero=True)
        if not isinstance(self.bandwidth, Uniform):
            check_positive("bandwidth", self.bandwidth)

    def apply(self, member: Member) -> None:
        source = self.points if hasattr(self.points, "sampler") else FromFunction(self.points)
        reference, sample = self._get_reference(member), source.sampler(member)

        def draw(steps: int) -> NamedTensors:
            sample_now = source.sampler(member) if member.is_streaming else sample
            points = sample_now(steps * self.n_points)
            with torch.no_grad():
                outputs = _select_outputs(self.transform, reference(points))
            drawn = {
                "points": points,
                "reference": convert_finite("the reference's output", outputs),
            }
            return map_tensors(lambda tensor: tensor.unflatten(0, (steps, self.n_points)), drawn)

        if isinstance(self.bandwidth, Uniform):
            bandwidth = self.bandwidth.draw(member.rng)
        else:
            bandwidth = get_member_value("bandwidth", self.bandwidth, member.index, member.count)
        weight = get_member_value("weight", self.weight, member.index, member.count)
        member.penalties.append(
            Penalty(
                partial(_compute_repulsion, self.transform, self.kernel),
                index_tensors(draw(1), 0) | _create_scalars(bandwidth=bandwidth, weight=weight),
                redraw=draw if self.redraw else None,
                draws=["bandwidth"] if self.redraw else ["bandwidth", "points"],
                diagnose=None if self.kernel else _diagnose_repulsion,
            )
        )

    def _get_reference(self, member: Member) -> Callable[[Tree], Tree]:
        reference, columns = self.reference, None
        if isinstance(reference, Ensemble):
            columns = reference.metadata.columns
            if len(reference) not in (1, member.count):
                raise ValueError(
                    f"the reference has {len(reference)} members, but must have 1 or "
                    f"{member.count}; select one with reference.member(0)"
                )
            reference = reference.member(member.index % len(reference))
        if isinstance(reference, WithBackbone) and isinstance(member.backbone, Backbone):
            if not reference.backbone.has_same_state(member.backbone):
                raise ValueError("the reference has another backbone than this fit")
            reference = reference.head
        if not isinstance(reference, nn.Module):
            return lambda points: _convert_outputs(call_module(reference, points))
        # In train mode, dropout would add noise to the reference and BatchNorm would modify it.
        module = reference
        if module.training:
            module = clone_module(module, alias_parameters(module.parameters())).eval()
        like = next(module.parameters(), None)

        def evaluate(points: Tree) -> Tree:
            x = reorder_columns("x", points, member.columns, columns)
            return call_module(
                module, x if like is None else cast_floats("the repulsive points", x, like)
            )

        return evaluate


@dataclass
class WithoutIdleWarning:
    """Applies a method for a caller that chooses its settings itself, and needs no diagnosis."""

    method: Method | Sequence[Method] | None

    def apply(self, member: Member) -> None:
        for method in (
            self.method if isinstance(self.method, Sequence) else filter(None, [self.method])
        ):
            method.apply(member)
        for penalty in member.penalties:
            penalty.diagnose = None


def _convert_outputs(outputs: Tree) -> Tree:
    return (
        convert_array("the reference's output", outputs)
        if isinstance(outputs, np.ndarray | list) and not list_tensors(outputs)
        else outputs
    )


def _select_outputs(transform: Transform | None, outputs: Tree) -> Tensor:
    selected = outputs if transform is None else transform(outputs)
    if not isinstance(selected, Tensor):
        raise TypeError(
            f"repulsion compares one tensor, but got {type(selected).__name__}. "
            "Select it with transform, as in Repulsive(..., transform=lambda out: out[0])"
        )
    return flatten_rows(selected)


def _compute_repulsion(
    transform: Transform | None,
    kernel: Kernel | None,
    tensors: NamedTensors,
    outputs: Tree,
    _: object,
) -> Tensor:
    outputs, reference = _select_outputs(transform, outputs), tensors["reference"]
    if outputs.shape != reference.shape:
        raise ValueError(
            f"at the repulsive points the network gives shape {tuple(outputs.shape)}, "
            f"but the reference gives {tuple(reference.shape)}"
        )
    if kernel is None:
        return tensors["weight"] * similarity_loss(
            outputs, reference, tensors["bandwidth"], check=False
        )
    return tensors["weight"] * kernel(outputs, reference, tensors["bandwidth"]).mean()


def _diagnose_repulsion(tensors: list[NamedTensors], history: Tensor) -> str:
    weights = torch.tensor([float(own["weight"]) for own in tensors])
    similarity = (history / weights[:, None])[weights > 0]
    if len(similarity) and similarity.amax(1).mean() < _NEGLIGIBLE:
        return (
            "repulsion never acted: the members stayed many bandwidths away from the reference. "
            "Raise bandwidth. For classes, also pass transform=torch.nn.Softmax(-1)."
        )
    if len(similarity) and similarity.amin(1).mean() > 1 - _NEGLIGIBLE:
        return (
            "repulsion never acted: the members stayed well within a bandwidth of the reference. "
            "Lower bandwidth or raise weight, or repel farther from the data."
        )
    return ""


@dataclass
class Bootstrap:
    """Train each member on its own resample of the rows, drawn with replacement."""

    def apply(self, member: Member) -> None:
        used = member.weights.nonzero()[:, 0]
        draws = torch.as_tensor(member.rng.integers(len(used), size=len(used))).to(used)
        member.weights = member.weights * used[draws].bincount(minlength=len(member.weights))


@dataclass
class Anchored:
    """Pull each member towards its own draw from a Gaussian prior (Pearce et al.).

    The loss is ``(squared errors + noise_variance * |w - anchor|^2 / prior_variance) / rows``.

    Args:
        noise_variance: The variance of the targets' noise: one number, or one for each member.
        prior_variance: One number, or one for each parameter's name. Members then start at
            anchors drawn with that variance. By default the anchor is the network's own
            initialisation, with the variance that PyTorch gives a linear layer.
        rows: The number of training rows. Only a :class:`Trainer` must be told.
    """

    noise_variance: Setting = 1e-4
    prior_variance: float | Mapping[str, float] | None = None
    rows: int | None = None
    needs_rows = False

    def __post_init__(self) -> None:
        check_positive("noise_variance", self.noise_variance)
        check_count("rows", 1 if self.rows is None else self.rows)

    def apply(self, member: Member) -> None:
        noise = get_member_value("noise_variance", self.noise_variance, member.index, member.count)
        if member.is_streaming and self.rows is None:
            raise ValueError(
                "the strength of the anchoring depends on the number of training rows, which "
                "a Trainer cannot count: pass Anchored(rows=...)"
            )
        rows = self.rows or int(member.weights.count_nonzero())
        tensors: NamedTensors = {}
        # By position, since a later method may wrap the network and so rename them.
        for i, (name, parameter) in enumerate(get_trainable_parameters(member.network).items()):
            variance = self._get_variance(member.network, name)
            anchor = parameter.detach()
            if self.prior_variance is not None:
                anchor = torch.as_tensor(member.rng.normal(0, variance**0.5, tuple(anchor.shape)))
            if member.previous_draws is None:
                parameter.detach().copy_(anchor)
            tensors[f"anchor {i}"] = (
                (member.previous_draws or {}).get(f"anchor {i}", anchor).clone()
            )
            tensors |= _create_scalars(**{f"strength {i}": noise / variance / rows})
        member.penalties.append(Penalty(_compute_anchoring, tensors, draws=list(tensors)[::2]))

    def _get_variance(self, network: nn.Module, name: str) -> float:
        prior = self.prior_variance
        if prior is None:
            layer = network.get_submodule(name.rpartition(".")[0])
            weight = getattr(layer, "weight", network.get_parameter(name))
            return 1 / (3 * weight.shape[1:].numel())
        variance = prior.get(name) if isinstance(prior, Mapping) else prior
        check_positive(f"the prior variance of {name!r}", variance)
        return float(variance or 0)


def _compute_anchoring(
    tensors: NamedTensors, outputs: Tensor, parameters: dict[str, Tensor]
) -> Tensor:
    offsets = [value - tensors[f"anchor {i}"] for i, value in enumerate(parameters.values())]
    return torch.stack(
        [tensors[f"strength {i}"] * (d * d).sum() for i, d in enumerate(offsets)]
    ).sum()


@dataclass
class RandomizedPrior:
    """Add a frozen random network to each member (Osband et al.).

    Each member becomes a module with two parts, ``network`` and ``prior``. Members that are
    trained further keep the prior that they have.

    Args:
        scale: The factor on the frozen network: one number, or one for each member.
        make: Makes the frozen network. By default it is made like the trained one.
    """

    scale: Setting = 3.0
    make: Callable[[], nn.Module] | None = None
    needs_rows = False

    def __post_init__(self) -> None:
        check_positive("scale", self.scale, or_zero=True)

    def apply(self, member: Member) -> None:
        scale = get_member_value("scale", self.scale, member.index, member.count)
        if member.previous_draws is not None and isinstance(member.network, WithPrior):
            return
        if member.previous_draws is not None and self.make is None:
            raise ValueError("to add a prior to trained members, pass RandomizedPrior(make=...)")
        like = get_first_parameter(member.network)
        member.network = WithPrior(member.network, (self.make or member.make)(), scale).to(
            like.device, like.dtype
        )


def _create_scalars(**values: float) -> NamedTensors:
    return {
        name: torch.tensor(value, dtype=torch.float64, device="cpu")
        for name, value in values.items()
    }
