"""What ``fit`` and ``Trainer`` share: from their arguments to members, and from data to steps."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repulsive.backbone import Backbone
from repulsive.data import DataConverter
from repulsive.engine.batches import Batch, Dataset
from repulsive.engine.fingerprint import (
    is_allow_listed,
)
from repulsive.engine.initialization import (
    ErrorCopier,
    Method,
    NetworkFactory,
    alias_parameters,
    apply_methods,
    clone_module,
    find_shared_frozen_parameters,
    materialize_lazy_layers,
    unshare_unfrozen_parameters,
    use_member_seed,
)
from repulsive.engine.loop import Feed, Loop, LoopOptions
from repulsive.engine.member import (
    ErrorFunction,
    Member,
    get_first_parameter,
    get_state_tensors,
    get_trainable_parameters,
)
from repulsive.engine.optimizers import OptimizerConfig
from repulsive.engine.rng import preserve_global_generators
from repulsive.engine.trees import Tree, index_tensors, list_tensors
from repulsive.ensemble import Ensemble
from repulsive.inputs import describe_inputs
from repulsive.metadata import ColumnNames, History, TrainingMetadata, TrainingPath
from repulsive.serialization.ensembles import EnsembleRecord
from repulsive.validation import (
    check_count,
    check_positive,
)

type Schedule = float | Callable[[int], float] | None

_DEFAULT_MEMBER_COUNT = 20
_MEMBER_STREAM, _BATCH_STREAM, _STEP_STREAM, _GLOBAL_STREAM = range(4)


class TrainingRun:
    """The members in training, and their loop. :func:`repulsive.fit` describes the arguments."""

    def __init__(
        self,
        make: Callable[[], nn.Module] | Ensemble,
        method: Method | Sequence[Method] | None,
        *,
        members: int | None,
        seed: int,
        error: ErrorFunction,
        optimizer: OptimizerConfig,
        backbone: nn.Module | None,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
        replay: bool | None,
        vectorize: bool,
        is_streaming: bool,
    ) -> None:
        previous = self.previous = make if isinstance(make, Ensemble) else None
        default_count = len(previous) if previous else _DEFAULT_MEMBER_COUNT
        count = default_count if members is None else members
        _check_options(count, seed, optimizer, replay, vectorize)
        self.methods, self.seed, self.error = _list_methods(method), seed, error
        self.device, self.dtype = device, dtype
        if previous is None:
            self.factory, self.metadata = NetworkFactory(make), TrainingMetadata()  # type: ignore[arg-type]
            initial_device = self.factory.device
        elif len(previous) in (1, count):
            self.frozen = alias_parameters(find_shared_frozen_parameters(list(previous.members)))
            self.metadata, initial_device = previous.metadata, torch.device("cpu")
        else:
            raise ValueError(f"the ensemble has {len(previous)} members, but members={members}")
        self.initial_device = initial_device
        with preserve_global_generators(initial_device):
            self.members = [self._create_member(index, count) for index in range(count)]
        self.backbone = self._create_backbone(backbone)
        first = self.members[0]
        for member in self.members:
            member.backbone, member.cache = self.backbone, first.cache
            member.is_streaming = is_streaming
        self.shared_parameters = find_shared_frozen_parameters(self.list_networks())
        seeds = self.metadata.seeds or [member.generator.initial_seed() for member in self.members]
        self.metadata = replace(self.metadata, seeds=seeds * (count // len(seeds)))
        step_seed = int(self._create_rng(0, _GLOBAL_STREAM).integers(2**32))
        plain_reason = "" if vectorize else "vectorize=False"
        self.options = LoopOptions(optimizer, replay, plain_reason, step_seed, is_streaming)
        self.converter = DataConverter(first.network, self.backbone, count, first.make)
        self.error_copier = ErrorCopier(error, self.members)

    def list_networks(self) -> list[nn.Module]:
        return [member.network for member in self.members]

    def convert_data(self, x: Any, y: Any, weights: Any, per_member: bool) -> Dataset:
        data, self.metadata = self.converter.convert(x, y, weights, per_member, self.metadata)
        return data

    def assign_rows(self, data: Dataset) -> None:
        # Users' methods may modify the weights in place.
        is_builtin = all(
            type(method).__module__.startswith("repulsive.") for method in self.methods
        )
        columns = None if self.backbone else self.metadata.columns
        for member, weights in zip(self.members, self.converter.list_weights(data), strict=True):
            member.x, member.y = (
                index_tensors(part, member.index) if data.per_member else part for part in data[:2]
            )
            member.weights, member.columns = weights if is_builtin else weights.clone(), columns

    def apply_methods(self, methods: Sequence[Method]) -> None:
        """Finish the members, now that they have rows."""
        materialize_lazy_layers(self.members)
        apply_methods(self.members, methods)
        materialize_lazy_layers(self.members)  # A method may have added lazy layers.
        for member in self.members:
            member.penalized_names = set(get_trainable_parameters(member.network))
        # Further training keeps what is drawn once, and renews what is drawn at every step.
        for member in self.members if self.metadata.step_count else ():
            rng = self._create_rng(member.index, _STEP_STREAM)
            member.generator.manual_seed(int(rng.integers(2**32)))
            member.rng.bit_generator.state = rng.bit_generator.state

    def create_loop(self, batch: Batch, lr: float | None, saved: Any = None) -> Loop:
        unshare_unfrozen_parameters(self.list_networks(), self.shared_parameters)
        self.error_copier.refresh()
        return Loop(self.members, self.options, batch, lr, saved)

    def train(
        self, loop: Loop, feed: Feed, step_count: int, schedule: Schedule, first_lr: float | None,
        on_progress: Callable[[int], Any] = bool,
    ) -> None:  # fmt: skip
        """Take steps. ``first_lr`` is the first step's rate, so that no step asks for it twice."""
        stop, rates = loop.step_count + step_count, [first_lr]
        can_look_ahead = step_count > 1 and is_allow_listed(schedule)
        while loop.step_count < stop:
            round_steps = loop.count_round_steps(feed) if can_look_ahead else 1
            steps = range(loop.step_count + len(rates), min(loop.step_count + round_steps, stop))
            rates += [evaluate_schedule(schedule, step) for step in steps]
            if any(parameter.requires_grad for parameter in self.shared_parameters):
                unshare_unfrozen_parameters(self.list_networks(), self.shared_parameters)
            if self.error_copier.refresh():
                loop.demote("the error object was modified during training", to_plain=True)
            loop.run_round(feed, rates)
            on_progress(len(rates))
            rates = []

    def create_record(self) -> EnsembleRecord:
        """The members' own networks, which must be in the modes in which they train."""
        networks = self.list_networks()
        eval_layers = [
            [name for name, m in own.named_modules() if not m.training] for own in networks
        ]
        self.metadata = replace(self.metadata, eval_layers=eval_layers)
        history = History(*torch.empty(2, len(networks), 0))
        path = TrainingPath("plain", "no step was taken")
        return EnsembleRecord(
            networks, self.backbone, history, self.collect_draws(), path, self.metadata
        )

    def copy_progress(self, loop: Loop, target: Ensemble | EnsembleRecord) -> None:
        terms = loop.history[: loop.step_count]
        step_count = self.metadata.step_count + loop.step_count
        vars(target).update(
            history=History(torch.from_numpy(terms[:, 0].T), torch.from_numpy(terms[:, -1].T)),
            training_path=TrainingPath(loop.plan.name, loop.plan.reason),
            metadata=replace(self.metadata, step_count=step_count),
        )

    def collect_draws(self) -> dict[str, Tensor]:
        draws = [_name_draws(member) for member in self.members]
        return {
            name: torch.stack([own[name] for own in draws])
            for name, first in draws[0].items()
            if all(name in own and own[name].shape == first.shape for own in draws)
        }

    def warn_if_identical(self) -> None:
        first, last = (get_state_tensors(self.members[i].network).values() for i in (0, -1))
        pairs = zip(first, last, strict=False)
        if len(self.members) > 1 and all(a.to_dense().equal(b.to_dense()) for a, b in pairs):
            warnings.warn(
                f"members 0 and {len(self.members) - 1} have identical parameters; make() must not "
                "set a seed or copy one module",
                stacklevel=3,
            )

    def _encode_points(
        self, name: str, points: Tree, columns: ColumnNames, per_member: bool = False
    ) -> Tree:
        return self.converter.encode_points(self.metadata, name, points, columns, per_member)

    def _create_member(self, index: int, count: int) -> Member:
        rng = np.random.default_rng([self.seed, index, _MEMBER_STREAM])
        generator = torch.Generator().manual_seed(int(rng.integers(2**32)))
        make = partial(self._create_network, index)
        batch_rng = self._create_rng(index, _BATCH_STREAM)
        with use_member_seed(generator, self.initial_device):
            network = make()
        member = Member(
            index, count, rng, batch_rng, generator, make, network, self.error, self._encode_points
        )
        if self.previous:
            draws = self.previous.draws if len(self.previous) == count else {}
            member.previous_draws = {name: values[index] for name, values in draws.items()}
        return member

    def _create_network(self, index: int) -> nn.Module:
        if self.previous:
            network = clone_module(
                self.previous.members[index % len(self.previous)], self.frozen
            ).train()
            eval_layers = self.previous.metadata.eval_layers or [[]]
            for name, layer in network.named_modules():
                layer.training = name not in eval_layers[index % len(eval_layers)]
        else:
            network = self.factory()
        if self.device is not None or self.dtype is not None:
            network = network.to(self.device, self.dtype)
        return network if network.training else network.train()

    def _create_backbone(self, module: nn.Module | None) -> Backbone | None:
        like = get_first_parameter(self.members[0].network)
        if self.previous:
            inherited = self.previous.backbone
            if module is not None and not (
                inherited and inherited.has_same_state(Backbone(module, like))
            ):
                raise ValueError("an ensemble keeps the backbone that it has; leave out backbone=")
            module = inherited.module if inherited else None
        backbone = None if module is None else Backbone(module, like)
        return backbone if backbone is None or self.device is None else backbone.to(self.device)

    def _create_rng(self, index: int, stream: int) -> np.random.Generator:
        previous_steps = [self.metadata.step_count] if self.metadata.step_count else []
        return np.random.default_rng([self.seed, index, stream, *previous_steps])


def evaluate_schedule(schedule: Schedule, step: int) -> float | None:
    lr = schedule(step) if callable(schedule) else schedule
    if schedule is not None and not (isinstance(lr, Real | Tensor) and 0 <= lr < math.inf):
        raise ValueError(f"lr must be a finite number, not negative; got {lr!r} at step {step}")
    return None if lr is None else float(lr)


def _check_options(
    count: int, seed: int, optimizer: OptimizerConfig, replay: Any, vectorize: Any
) -> None:
    check_count("members", count)
    check_count("seed", seed, minimum=0)
    check_positive("weight_decay", optimizer.weight_decay or 0, or_zero=True)
    if replay not in (None, True, False):
        raise ValueError(f"replay must be True, False or None; got {replay!r}")
    if vectorize not in (True, False):
        raise ValueError(f"vectorize must be True or False; got {vectorize!r}")


def _list_methods(method: Any) -> list[Method]:
    methods = list(method) if isinstance(method, Sequence) else [] if method is None else [method]
    if not all(hasattr(m, "apply") and not isinstance(m, type | nn.Module) for m in methods):
        raise TypeError(f"method must be like Bootstrap() or Repulsive(...); got {method!r}")
    return methods


def _name_draws(member: Member) -> dict[str, Tensor]:
    draws: dict[str, Tensor] = {}
    for index, penalty in enumerate(member.penalties):
        for name in penalty.draws:
            tree = penalty.tensors[name]
            for spec, tensor in zip(describe_inputs(tree), list_tensors(tree), strict=True):
                key = name if spec.key is None else f"{name}.{spec.key}"
                draws[f"{key} ({index})" if key in draws else key] = tensor
    return draws
