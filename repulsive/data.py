"""From ``x``, ``y`` and ``weights``, or a pool, to the tensors that members train on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from repulsive.backbone import Backbone
from repulsive.engine.batches import Dataset
from repulsive.engine.member import get_first_parameter
from repulsive.engine.rng import seed_global_generators
from repulsive.engine.trees import Tree, format_shapes, list_tensors, map_tensors
from repulsive.inputs import cast_floats, cast_inputs, convert_tree, describe_inputs, format_specs
from repulsive.metadata import ColumnNames, TrainingMetadata
from repulsive.validation import convert_weights, get_column_names, reorder_columns


@dataclass
class DataConverter:
    """Validates data, and computes its features if there is a backbone.

    Attributes:
        network: The first member's, for its dtype and device.
        backbone: The shared backbone, if any.
        member_count: The size of the ensemble.
        make: Returns a spare network, on which to try integer inputs.
    """

    network: nn.Module
    backbone: Backbone | None
    member_count: int
    make: Callable[[], nn.Module]

    def convert(
        self, x: Any, y: Any, weights: Any, per_member: bool, metadata: TrainingMetadata
    ) -> tuple[Dataset, TrainingMetadata]:
        """The data, and ``metadata`` completed with its columns and shapes."""
        row_axes, like = 1 + per_member, get_first_parameter(self.network)
        columns = metadata.columns or get_column_names(x)
        target_columns = metadata.target_columns or get_column_names(y)
        x = map_tensors(torch.detach, convert_tree("x", x, row_axes, columns))
        y = map_tensors(torch.detach, convert_tree("y", y, row_axes, target_columns))
        row_count = self._check_rows(x, y, per_member)
        if weights is not None:
            weights = convert_weights(weights, self.member_count, row_count)
            weights = weights.to(like.device, torch.promote_types(like.dtype, torch.float32))
        x = cast_inputs(x, self.backbone or self.network, row_axes, metadata.inputs, self._make)
        features = self._compute_features(x, per_member)
        if columns != metadata.columns or target_columns != metadata.target_columns:
            metadata = replace(metadata, columns=columns, target_columns=target_columns)
        if not metadata.inputs:
            feature_specs = describe_inputs(features, row_axes) if self.backbone else []
            metadata = replace(
                metadata, inputs=describe_inputs(x, row_axes), features=feature_specs
            )
        return Dataset(features, cast_floats("y", y, like), weights, per_member), metadata

    def encode_points(
        self,
        metadata: TrainingMetadata,
        name: str,
        points: Tree,
        columns: ColumnNames,
        per_member: bool,
    ) -> Tree:
        """From tensors like those of the user's ``x`` to the network's inputs."""
        specs, row_axes = metadata.inputs, 1 + per_member
        is_single, dtype = specs[0].key is None, getattr(torch, specs[0].dtype)
        if is_single and isinstance(points, Tensor):
            points = reorder_columns(name, points, columns, metadata.columns).to(dtype)
        points = cast_inputs(points, self.backbone or self.network, row_axes, specs)
        actual = describe_inputs(points, row_axes)
        # Token sequences may be padded to another length, and a backbone may take any size.
        is_fixed = is_single and dtype.is_floating_point and not self.backbone
        layouts = [
            [(spec.key, spec.row_shape if is_fixed else len(spec.row_shape)) for spec in own]
            for own in (actual, specs)
        ]
        if layouts[0] != layouts[1]:
            raise ValueError(f"{name} has {format_specs(actual)}, but x has {format_specs(specs)}")
        return self._compute_features(points, per_member)

    def list_weights(self, data: Dataset) -> list[Tensor]:
        """Each member's row weights. Equal ones are one tensor."""
        weights = data.weights
        if weights is None:
            like = get_first_parameter(self.network)
            dtype = torch.promote_types(like.dtype, torch.float32)
            weights = torch.ones(data.row_count, dtype=dtype, device=like.device)
        return list(weights) if weights.ndim == 2 else [weights] * self.member_count

    def _check_rows(self, x: Tree, y: Tree, per_member: bool) -> int:
        """Returns their number."""
        shape, y_shape = (tuple(list_tensors(part)[0].shape[: 1 + per_member]) for part in (x, y))
        if 0 in shape:
            raise ValueError(f"x has no rows; got {format_shapes(x)}")
        if per_member and shape[0] != self.member_count:
            raise ValueError(
                f"with per_member=True, x must start with ({self.member_count}, rows); got {shape}"
            )
        if y_shape != shape:
            raise ValueError(
                f"x and y must have the same rows; x has {format_shapes(x)}, "
                f"and y has {format_shapes(y)}"
            )
        return shape[-1]

    def _make(self) -> nn.Module:
        with seed_global_generators(0, get_first_parameter(self.network).device):
            return self.backbone or self.make().eval()

    def _compute_features(self, x: Tree, per_member: bool) -> Tree:
        if self.backbone is None:
            return x
        try:
            with torch.no_grad(), seed_global_generators(0, self.backbone.like.device):
                return self.backbone.compute_features(x, per_member)
        except (RuntimeError, IndexError, TypeError) as error:
            message = f"the backbone cannot take inputs with {format_shapes(x)}: {error}"
            raise ValueError(message) from error
