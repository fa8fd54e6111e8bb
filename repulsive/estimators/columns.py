"""From columns to the networks' inputs, noting the cells that training did not prepare them for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.stats import beta, rankdata
from sklearn.linear_model import Ridge
from sklearn.preprocessing import TargetEncoder

from repulsive.estimators.folds import deal, near_copies
from repulsive.estimators.frames import Column
from repulsive.estimators.robust import centre_and_scale, is_wild, rounded

_FAMILIAR = 20  # With fewer examples, the networks cannot learn what a gap means.
_ONE_HOT, _RAREST_ONE_HOT = 32, 5
_HEAVY_TAIL = 2
_FEWEST_IDS = 50
_CHANGE = 2  # What a change in a constant column may do, in the target's standard deviations.
_FARTHEST = 10  # A later cell is wild if it is this many times farther out than any in training.
_VALUES_AT_ONCE = 2**19
_DAY = 86_400
_PERIODS = (_DAY, 7 * _DAY, 365.2425 * _DAY)


class Inputs(NamedTuple):
    """Encoded rows.

    Attributes:
        x: ``(rows, inputs)``.
        owners: ``(inputs,)``: the part of the encoding that each input came from.
        unknown: ``(rows, parts)``: gaps and labels of a kind that training hardly showed.
        surprise: ``(rows,)``: above 0 where a constant column changed, or a cell is wild.
    """

    x: np.ndarray
    owners: np.ndarray
    unknown: np.ndarray
    surprise: np.ndarray

    def pieces(self) -> Iterator["Inputs"]:
        """Some rows at a time, to bound the memory."""
        size = _VALUES_AT_ONCE // max(self.x.shape[1], 64) + 1
        for start in range(0, len(self.x), size):
            rows = slice(start, start + size)
            yield Inputs(self.x[rows], self.owners, self.unknown[rows], self.surprise[rows])


Encoded = tuple[list[np.ndarray], np.ndarray, Any]  # One part's inputs, unknown and surprise.


@dataclass
class Quantity:
    """A column of numbers or dates. Missing and wild cells become the centre, and set a flag."""

    place: int
    dated: bool
    centre: float
    scale: float  # 0 for a constant.
    reach: float  # Beyond this distance from the centre, a cell is wild.
    median: float
    bulk: float  # For a heavy tail, the scale of a second, logarithmic input. Otherwise 0.
    periods: list[float]
    gaps: int
    wild: int

    @classmethod
    def learn(cls, place: int, column: Column, dated: bool) -> Self:
        values = column.numbers(dated)
        present = values[~np.isnan(values)]
        tame = present[~is_wild(present)]
        if not len(tame):
            return cls(place, dated, 0, 0, np.inf, 0, 0, [], 0, 0)
        (centre, scale), median = centre_and_scale(tame), float(np.median(tame))
        reach = _FARTHEST * np.abs(tame - centre).max() if scale else 1e-6 * abs(centre)
        bulk = float(np.median(np.abs(tame[tame != median] - median))) if scale else 0
        # A cycle counts if the dates span it twice, and do not all fall on one point of it.
        periods = [p for p in _PERIODS if dated and np.ptp(tame) > 2 * p and np.ptp(tame % p) > 0]
        gaps, wild = len(values) - len(present), np.sum(np.abs(present - centre) > reach)
        bulk *= scale > _HEAVY_TAIL * bulk
        return cls(place, dated, centre, scale, reach, median, bulk, periods, gaps, int(wild))

    def encode(self, column: Column) -> Encoded:
        values = column.numbers(self.dated)
        gap, distance = np.isnan(values), np.abs(values - self.centre)
        wild = distance > self.reach
        values = np.where(gap | wild, self.centre, values)
        inputs = [(values - self.centre) / self.scale] if self.scale else []
        if self.bulk:
            inputs.append(np.arcsinh((values - self.median) / self.bulk) / 2)
        for period in self.periods:
            inputs += [wave(2 * np.pi * values / period) for wave in (np.sin, np.cos)]
        flags = [(gap, self.gaps), (wild, self.wild)]
        inputs += [cells for cells, seen in flags if seen and (self.scale or seen >= _FAMILIAR)]
        new_wild = wild & (self.wild < _FAMILIAR)
        size = 2 * np.log1p(distance / self.scale) if self.scale else _CHANGE
        unknown = new_wild | (gap & (self.gaps < _FAMILIAR))
        return inputs, unknown, np.where(new_wild, size, 0)


@dataclass
class Category:
    """A column of labels: one-hot for the commonest, and each label's effect on the target.

    ``counts`` and ``effects`` have an entry for each label, and a last one for all other labels.
    """

    place: int
    labels: list[str]
    counts: list[int]
    effects: list[list[float]]

    @classmethod
    def learn(cls, place: int, column: Column, groups: np.ndarray) -> Self:
        labels, codes = column.labels()
        # A label that only one subject has, such as an id, tells nothing about the next subject.
        counts = np.bincount(np.unique(groups * len(labels) + codes) % len(labels))
        kept = sorted(np.flatnonzero(counts > 1), key=lambda code: (-counts[code], labels[code]))
        others = int(np.sum(counts == 1))
        return cls(place, [labels[code] for code in kept], [*counts[kept].tolist(), others], [])

    @property
    def one_hot(self) -> int:
        return sum(count >= _RAREST_ONE_HOT for count in self.counts[:-1][:_ONE_HOT])

    def codes(self, column: Column) -> np.ndarray:
        known = {label: code for code, label in enumerate(self.labels)}
        labels, codes = column.labels()
        return np.array([known.get(label, len(known)) for label in labels])[codes]

    def encode(self, column: Column) -> Encoded:
        codes = self.codes(column)
        unfamiliar = np.less(self.counts, _FAMILIAR) & [not label for label in [*self.labels, ""]]
        unseen = unfamiliar[codes]  # Other labels, or gaps, of which training had few.
        if self.counts[1:] == [0]:  # It was constant.
            return [], unseen, _CHANGE * (unseen & [cell is not None for cell in column.values])
        inputs = [codes == code for code in range(self.one_hot)]
        if self.effects:
            rarity = np.array([*self.counts[:-1], 0.5]) ** -0.5
            inputs += [rarity[codes], *np.array(self.effects)[codes].T]
        return inputs, unseen, 0

    def learn_effects(self, column: Column, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Returns each row's effects as the other folds saw them, which hides its own target."""
        codes, everyone = self.codes(column), np.arange(len(self.counts))[:, None]

        def effects(rows: np.ndarray) -> np.ndarray:
            encoder = TargetEncoder([everyone[:-1, 0]], target_type="continuous", smooth=2.0)
            fits = (encoder.fit(codes[rows, None], target[rows]) for target in targets.T)
            return np.hstack([fitted.transform(everyone) for fitted in fits])

        self.effects = effects(folds >= 0).tolist()
        return np.stack([effects(folds != fold) for fold in range(folds.max() + 1)])[folds, codes]


@dataclass
class Columns:
    """The encoding of a whole table."""

    parts: list[Quantity | Category]

    @classmethod
    def learn(cls, table: list[Column], groups: np.ndarray) -> Self:
        parts: list[Quantity | Category] = []
        for place, column in enumerate(table):
            meanings = column.meanings()
            if meanings & {"number", "date"}:
                parts.append(Quantity.learn(place, column, "date" in meanings))
            if "label" in meanings:
                parts.append(Category.learn(place, column, groups))
        return cls(parts)

    def encode(self, table: list[Column]) -> Inputs:
        rows = len(table[0].values)
        inputs: list[np.ndarray] = []
        owners, unknown, surprise = [], [], np.zeros(rows)
        for number, part in enumerate(self.parts):
            own_inputs, own_unknown, own_surprise = part.encode(table[part.place])
            inputs += map(rounded, own_inputs)
            owners += [number] * len(own_inputs)
            unknown.append(own_unknown)
            surprise = np.hypot(surprise, own_surprise)
        x = np.stack(inputs or [np.zeros(rows, np.float32)], 1)  # A network needs an input.
        return Inputs(x, np.array(owners or [0]), np.stack(unknown, 1), surprise)

    def quantities(self, inputs: Inputs) -> np.ndarray:
        """The places in ``inputs.x`` of the standardised numbers and dates."""
        varying = [i for i, p in enumerate(self.parts) if isinstance(p, Quantity) and p.scale]
        return np.searchsorted(inputs.owners, varying)


def prepare(
    table: list[Column], targets: np.ndarray, groups: np.ndarray | None, fold_count: int,
    rng: np.random.Generator,
) -> tuple[Columns, Inputs, np.ndarray]:  # fmt: skip
    """The encoding, and the training rows' inputs and folds. ``targets`` are standardised."""
    columns = Columns.learn(table, np.arange(len(targets)) if groups is None else groups)
    inputs = columns.encode(table)

    def left_for(number: int) -> np.ndarray:
        """The targets, less a linear fit to the other parts, which would blur this one's effect."""
        others = inputs.x * (inputs.owners != number)
        ridge = Ridge(10 + others.shape[1]).fit(others, targets)
        return targets - ridge.predict(others).reshape(targets.shape)

    ids = [
        number
        for number, part in enumerate(columns.parts)
        if isinstance(part, Quantity) and not part.dated and len(table) > 1
        if _may_be_ids(values := table[part.place].numbers())
        if not _follows(left_for(number), values)
    ]
    for number in ids:
        columns.parts[number] = Category(columns.parts[number].place, [], [len(targets)], [])
    inputs = columns.encode(table) if ids else inputs
    folds = deal(near_copies(inputs.x, targets, rng) if groups is None else groups, fold_count, rng)
    effects = {
        number: part.learn_effects(table[part.place], left_for(number), folds)
        for number, part in enumerate(columns.parts)
        if isinstance(part, Category) and len(part.labels) > part.one_hot
    }
    inputs = columns.encode(table) if effects else inputs
    for number, crossed in effects.items():
        inputs.x[:, np.flatnonzero(inputs.owners == number)[-targets.shape[1] :]] = rounded(crossed)
    return columns, inputs, folds


def _may_be_ids(values: np.ndarray) -> bool:
    whole = len(values) >= _FEWEST_IDS and (values % 1 == 0).all()
    return whole and len(np.unique(values)) == len(values)


def _follows(targets: np.ndarray, values: np.ndarray) -> bool:
    """Whether rows with close values have close targets, at a coarse, middle or fine scale."""
    ranks = values.argsort().argsort()
    for bins in 3, int(len(values) ** 0.5), len(values) // 2:
        places = ranks * bins // len(values)
        for target in rankdata(targets, axis=0).T / len(values):
            means = np.bincount(places, target) / np.bincount(places)
            explained = means[places].var() / (target.var() + 1e-12)
            if beta.sf(explained, (bins - 1) / 2, (len(values) - bins) / 2) < 0.003:
                return True
    return False
