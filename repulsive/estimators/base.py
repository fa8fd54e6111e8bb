"""What the estimators share: reading tables, fitting all or nothing, and their files."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from repulsive.estimators import frames
from repulsive.serialization import container, legacy
from repulsive.serialization.objects import Decoder, Encoder
from repulsive.validation import check_count


class TableEstimator(BaseEstimator):
    """An estimator whose ``predictor_`` is a tree of dataclasses, arrays and perceptrons."""

    _kind: ClassVar[str]
    _version: ClassVar[int]
    n_members: int
    hidden: Any
    steps: int | None
    random_state: Any

    def save(self, path: container.FilePath) -> None:
        """Write the fitted model to one self-contained file, atomically.

        Args:
            path: The file's name. Its folder must exist.
        """
        check_is_fitted(self)
        seed = self.random_state if isinstance(self.random_state, Integral) else None
        encoder = Encoder(mlps_only=True)
        description = {
            "parameters": self.get_params() | {"random_state": seed},
            "predictor": encoder.encode(self.predictor_),
            "columns": self.n_features_in_,
            "column_labels": self.column_labels_,
            "feature_names": getattr(self, "feature_names_in_", None),
        }
        container.write(path, self._kind, self._version, description, encoder.tensors)

    @classmethod
    def load(cls, path: container.FilePath) -> Self:
        """Read a saved model. No code in the file is executed.

        Args:
            path: The file that :meth:`save` wrote, in this release or an earlier one.
        """
        saved = legacy.upgrade_estimator(container.read(path, cls._kind, cls._version))
        model = cls(**saved.description["parameters"])
        model.hidden = tuple(np.atleast_1d(model.hidden).tolist())
        decoder = Decoder(path, saved.tensors)
        model.predictor_ = decoder.decode(saved.description["predictor"], "predictor")
        model.n_features_in_ = saved.description["columns"]
        model.column_labels_ = saved.description["column_labels"]
        if saved.description["feature_names"]:
            model.feature_names_in_ = np.array(saved.description["feature_names"], object)
        return model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def _start(self, X: Any) -> tuple[Self, list[frames.Column]]:
        """An unfitted copy that knows the columns of ``X``, and those columns."""
        check_count("n_members", self.n_members, minimum=2)
        check_count("steps", 1 if self.steps is None else self.steps)
        table, new = frames.read(X), clone(self)
        validate_data(new, X, skip_check_array=True)
        new.column_labels_ = frames.column_names(X)
        return new, table

    def _settings(self) -> dict[str, Any]:
        seed = check_random_state(self.random_state).randint(2**31)
        hidden, rng = np.atleast_1d(self.hidden).tolist(), np.random.default_rng(seed)
        return {"members": self.n_members, "hidden": hidden, "steps": self.steps, "rng": rng}

    def _become(self, new: Self) -> Self:
        """Take on a copy's fit in one step, so that an interrupt leaves no mixture of two."""
        kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        self.__dict__ = vars(new) | kept
        return self

    def _read(self, X: Any) -> list[frames.Column]:
        """The columns of a later table, which must be those that ``fit`` saw."""
        check_is_fitted(self, "n_features_in_")
        table, names = frames.read(X), frames.column_names(X)
        compared = hasattr(self, "feature_names_in_") and isinstance(table[0].name, str)
        if names and self.column_labels_ not in (None, names) and not compared:
            raise ValueError(f"X has columns {names}, but fit saw {self.column_labels_}, in order")
        validate_data(self, X, reset=False, skip_check_array=True)
        return table


def weights_and_groups(
    table: list[frames.Column], y: np.ndarray, sample_weight: Any, groups: Any
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's weight, at most 1, and the number of its group."""
    check_consistent_length(table[0].values, y, groups)
    weights = _check_sample_weight(sample_weight, y, dtype=float, ensure_non_negative=True)
    if not weights.any():
        raise ValueError("sample_weight must hold at least one weight above zero")
    if groups is not None:
        groups = frames.Column("groups", np.ravel(groups)).labels()[1]
    return (weights / weights.max()).astype(np.float32), groups
