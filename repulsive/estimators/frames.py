"""Reading users' tables, in any container, as columns of numbers or of labels."""

import math
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

_NO_NUMBER = {"", "?", "-", ".", "na", "n/a", "nan", "nat", "<na>", "null", "none", "unknown"}
_LIKE_A_NUMBER = re.compile(r"[-+$€£ ]*\d[\d.,/: ]*[%$€£]?")
_FEW_LABELS = 20


class Column(NamedTuple):
    """``values`` are numbers, dates or objects. ``categorical`` is the user's own word."""

    name: Any
    values: np.ndarray
    categorical: bool = False

    def labels(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells as text, and each row's place among them. A missing cell is ""."""
        places: dict[str, int] = {}
        codes = [places.setdefault(_text(cell), len(places)) for cell in self.values]
        return list(places), np.array(codes)

    def numbers(self, dated: bool = False) -> np.ndarray:
        """Floats, with dates and durations in seconds. A missing cell is NaN."""
        values, kind = self.values, self.values.dtype.kind
        if kind == "O":
            labels, codes = self.labels()
            parsed = [_parse(label, dated) for label in labels]
            values = np.array([math.inf if value is None else value for value in parsed])[codes]
        elif kind in "Mm":
            values = (values - np.zeros((), values.dtype)) / np.timedelta64(1, "s")
        values = values.astype(float, copy=False)
        other_kind = kind != "O" and dated != (kind == "M")
        unreadable = ~np.isnan(values) if other_kind else np.isinf(values)
        wanted = "a date like 2024-01-31" if dated else "a finite number"
        self.refuse(unreadable, f"where {wanted} belongs. Convert it, or fit it as a category.")
        return values

    def complete(self) -> np.ndarray:
        """Numbers, where a gap will not do."""
        values = self.numbers()
        self.refuse(np.isnan(values), "but it may not be missing (NaN). Fill or drop such rows.")
        return values

    def meanings(self) -> set[str]:
        """What the column holds: a "number", a "date", a "label", or two of them."""
        if self.categorical:
            return {"label"}
        if self.values.dtype.kind != "O":
            return {"date" if self.values.dtype.kind == "M" else "number"}
        labels = [label for label in self.labels()[0] if label.lower() not in _NO_NUMBER]
        typed = any(isinstance(cell, str) and cell.strip().isdecimal() for cell in self.values)
        if typed and all(map(str.isdecimal, labels)):
            return {"number", "label"}  # It may be a count or a postcode. The networks get both.
        # As labels, a column of "1,234" or "01/02/2024" would be lost without a word. So one that
        # is nearly all like numbers counts as numbers, and reading names its first odd cell.
        enough = len(labels) * (0.8 if len(labels) > _FEW_LABELS else 1)
        numbers = sum(_parse(label, False) is not None for label in labels)
        if numbers < enough <= sum(_parse(label, True) is not None for label in labels):
            return {"date"}
        alike = sum(bool(_LIKE_A_NUMBER.fullmatch(label)) for label in labels)
        return {
            "number" if max(numbers, alike * (len(labels) > _FEW_LABELS)) >= enough else "label"
        }

    def refuse(self, rows: np.ndarray, reason: str) -> None:
        """Raise a ValueError that names the first of these rows, if there is one."""
        if rows.any():
            cell = str(self.values[rows][0])
            raise ValueError(
                f"column {self.name!r} holds {cell!r} in row {rows.argmax()}, {reason}"
            )


def column_names(table: Any) -> list[str] | None:
    """A frame's labels as text. scikit-learn compares them only if they already are."""
    return [str(name) for name in table.columns] if hasattr(table, "columns") else None


def read(table: Any) -> list[Column]:
    """The columns of a pandas or polars frame, an array, a sparse matrix or a list of rows."""
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame: collect it first")
    if isinstance(frame, nw.DataFrame):
        if 0 in frame.shape:
            raise ValueError(f"X needs at least one row and one column; got shape {frame.shape}")
        return [_from_series(series) for series in frame.iter_columns()]
    if np.ma.isMaskedArray(table):
        table = np.ma.filled(table.astype(float), np.nan)
    kind = object if isinstance(table, list | tuple) else None
    cells = check_array(table, accept_sparse=True, dtype=kind, ensure_all_finite=False)
    cells = cells.toarray() if issparse(cells) else cells
    cells = cells.astype(str).astype(object) if cells.dtype.kind in "UST" else cells
    return [Column(place, values) for place, values in enumerate(cells.T)]


def read_targets(y: Any) -> np.ndarray:
    """``(rows, outputs)``."""
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    cells = y if np.ma.isMaskedArray(y) else np.asarray(y)
    table = read(cells[:, None] if cells.ndim == 1 else cells)
    return np.stack([column._replace(name="y").complete() for column in table], 1)


def subset(table: list[Column], rows: np.ndarray) -> list[Column]:
    """The rows where ``rows`` is true."""
    return table if rows.all() else [each._replace(values=each.values[rows]) for each in table]


def _from_series(series: Any) -> Column:
    if series.dtype.is_numeric() or series.dtype == nw.Boolean:
        return Column(series.name, series.cast(nw.Float64).to_numpy())
    if series.dtype == nw.Datetime:
        series = series.dt.replace_time_zone(None)  # People's days follow their own clocks.
    values = series.to_numpy()
    if values.dtype.kind not in "Mm":
        values = values.astype(object)
        values[series.is_null().to_numpy()] = None
    return Column(series.name, values, series.dtype in (nw.Categorical, nw.Enum))


def _text(cell: Any) -> str:
    """One spelling for 1, 1.0 and True, since one gap turns a column's integers into floats."""
    if isinstance(cell, float | np.floating | bool | np.bool_):
        return "" if math.isnan(cell) else str(int(cell) if float(cell).is_integer() else cell)
    return "" if cell is None else str(cell).strip()


def _parse(text: str, dated: bool) -> float | None:
    if text.lower() in _NO_NUMBER:
        return math.nan
    try:
        return (
            datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() if dated else float(text)
        )
    except ValueError:
        return None
