"""The result of a fit: many trained modules that predict as one."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from repulsive.backbone import Backbone, WithBackbone
from repulsive.engine.prediction import StackedPredictor, create_stacked_predictor, predict_members
from repulsive.engine.trees import (
    Tree,
    call_module,
    format_shapes,
    index_tensors,
    list_tensors,
    map_tensors,
    stack_tensors,
)
from repulsive.inputs import (
    cast_inputs,
    convert_tree,
    describe_inputs,
    format_specs,
    is_transformed,
)
from repulsive.metadata import History, TrainingMetadata, TrainingPath
from repulsive.serialization.container import FilePath
from repulsive.serialization.ensembles import EnsembleRecord, load_record, save_record

_MAX_STACKED_ROWS = 8  # Up to here, Python would take most of a prediction's time.


class Ensemble(nn.Module):
    """Sampled functions, as :func:`fit` returns them.

    It passes ``torch.export.export`` and ``torch.compile(fullgraph=True)`` if its members do.

    Attributes:
        members: The trained modules. With a backbone, these are the heads.
        history: The :class:`History` of the fit.
        draws: What the methods drew once for each member, with a leading member axis. For
            repulsion: ``"points"`` (unless they were redrawn) and ``"bandwidth"``. Structured
            points have an entry for each key, such as ``"points.input_ids"``.
        training_path: The :class:`TrainingPath` that the fit took, and why.
    """

    def __init__(self, members: Iterable[nn.Module], backbone: Backbone | None = None) -> None:
        super().__init__()
        self.members, self.backbone = nn.ModuleList(members), backbone
        self.history = History(*torch.empty(2, len(self), 0))
        self.draws: dict[str, Tensor] = {}
        self.training_path = TrainingPath("plain", "no step was taken")
        self.metadata = TrainingMetadata()
        self.predictor: StackedPredictor | None = None
        self.eval()

    def __len__(self) -> int:
        return len(self.members)

    def member(self, index: int) -> nn.Module:
        """One sampled function: the module that ``make`` built, after the backbone if there is one.

        Args:
            index: Its index in the ensemble, from 0.
        """
        network = self.members[index]
        return network if self.backbone is None else WithBackbone(self.backbone, network)

    def forward(self, x: Any, *, per_member: bool = False) -> Tree:
        """Evaluate every member. Each tensor of their outputs gains a leading member axis.

        ``ensemble(x)[i]`` is ``ensemble.member(i)(x)``. The result is detached unless ``x``
        requires gradients, a ``torch.func`` transform is active, or the ensemble is in train mode.

        Args:
            x: Inputs, as in :func:`fit`.
            per_member: Whether ``x`` is ``(members, rows, ...)``, with rows for each member.
        """
        row_axes, specs = 1 + per_member, self.metadata.inputs
        x = convert_tree("x", x, row_axes, self.metadata.columns)
        x = cast_inputs(
            x, self.members[0] if self.backbone is None else self.backbone, row_axes, specs
        )
        tensors = list_tensors(x)
        if per_member and len(tensors[0]) != len(self):
            raise ValueError(f"x must start with {len(self)} members; got {format_shapes(x)}")
        is_tracked = self.training or any(tensor.requires_grad for tensor in tensors)
        if torch.compiler.is_compiling():
            outputs = self._predict(x, per_member)
            is_tracked = is_tracked or torch.compiler.is_exporting()
            return outputs if is_tracked else map_tensors(torch.detach, outputs)
        try:
            if is_tracked or any(map(is_transformed, tensors)):
                return self._predict(x, per_member)
            return self._predict_detached(x, per_member)
        except (RuntimeError, IndexError, TypeError) as error:
            if not specs or [s[:2] for s in specs] == [s[:2] for s in describe_inputs(x, row_axes)]:
                raise
            raise ValueError(
                f"the network cannot take x with {format_shapes(x)}. It was trained on "
                f"{format_specs(specs)}: {error}"
            ) from error

    def save(self, path: FilePath) -> None:
        """Write the members, the backbone, the history and the draws to one file, atomically.

        Args:
            path: The file's name. Its directory must exist.
        """
        save_record(self.to_record(), path)

    @staticmethod
    def load(
        path: FilePath,
        make: Callable[[], nn.Module],
        *,
        make_prior: Callable[[], nn.Module] | None = None,
        backbone: nn.Module | None = None,
    ) -> "Ensemble":
        """Read a saved ensemble. Nothing in the file is executed.

        Args:
            path: The file that :meth:`save` wrote.
            make: The function that made the networks, as it was passed to :func:`fit`.
            make_prior: The ``make`` of :class:`RandomizedPrior`, if it had one of its own.
            backbone: If the fit had one, a module of that architecture. The ensemble uses the
                saved weights, and leaves this module unchanged.

        Raises:
            ValueError: If the file is damaged, or ``make`` builds another network.
        """
        return Ensemble.from_record(load_record(path, make, make_prior, backbone))

    def to_record(self) -> EnsembleRecord:
        return EnsembleRecord(
            list(self.members),
            self.backbone,
            self.history,
            self.draws,
            self.training_path,
            self.metadata,
        )

    @staticmethod
    def from_record(record: EnsembleRecord) -> "Ensemble":
        """Takes ownership of the networks, and may move their tensors into a stack."""
        ensemble = Ensemble(record.networks, record.backbone)
        ensemble.history, ensemble.draws = record.history, record.draws
        ensemble.training_path, ensemble.metadata = record.training_path, record.metadata
        if record.training_path.name != "plain":
            ensemble.predictor = create_stacked_predictor(ensemble.members)
        return ensemble

    def _predict_detached(self, x: Tree, per_member: bool) -> Tree:
        if self.backbone is None and (outputs := self._predict_stacked(x, per_member)) is not None:
            return outputs
        if not all(isinstance(parameter, nn.Parameter) for parameter in self.parameters()):
            return self._predict(x, per_member)  # torch.func.functional_call substituted them.
        try:
            with torch.no_grad():
                return self._predict(x, per_member)
        except RuntimeError:  # The members may use autograd themselves, as a force field does.
            return map_tensors(torch.detach, self._predict(x, per_member))

    def _predict_stacked(self, x: Tree, per_member: bool) -> Tensor | None:
        if not (
            self.predictor and type(x) is Tensor and 0 < x.shape[per_member] <= _MAX_STACKED_ROWS
        ):
            return None
        is_usual = describe_inputs(x, 1 + per_member) == self.metadata.inputs
        if not is_usual or torch.is_autocast_enabled(x.device.type):
            return None
        x = x if per_member else x.expand(len(self), *x.shape)
        return self.predictor.predict(x) if self.predictor.is_current(self.members) else None

    def _predict(self, x: Tree, per_member: bool) -> Tree:
        if self.backbone is not None:
            x = self.backbone.compute_features(x, per_member)
        inputs = [index_tensors(x, index) if per_member else x for index in range(len(self))]
        if torch.compiler.is_compiling():
            return stack_tensors(
                [call_module(*pair) for pair in zip(self.members, inputs, strict=True)]
            )
        outputs = predict_members(list(self.members), inputs)
        if not list_tensors(outputs[0]):
            raise TypeError(
                f"the members return {type(outputs[0]).__name__}, which cannot be stacked. "
                "Return tensors, or call each of ensemble.members"
            )
        return stack_tensors(outputs)
