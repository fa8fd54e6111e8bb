"""The regressor on real tables, under random, gap and edge splits, whole and with parts removed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import study, table_splits
from benchmarks.table_splits import COVERAGE, Prediction
from repulsive import RepulsiveRegressor

Novelty = Callable[[np.ndarray], np.ndarray]
# The book reruns these, since their table ships with scikit-learn.
LIVE = [{"name": "diabetes", "kind": "edge", "number": n, "seed": n} for n in (0, 2, 3)]


def constant(level: float) -> Novelty:
    return lambda x: np.full(len(x), level)


# Ways to decide where to widen. Repulsion is trained last, so all share the default's networks.
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {"repelled": None},
    "nowhere": {"distance": constant(0), "neighbour": None, "repelled": None},
    "everywhere": {"distance": constant(0), "neighbour": constant(1), "repelled": None, "push": 0},
    "cells alone": {"neighbour": None, "repelled": None},
    "neighbour alone": {"distance": constant(0), "repelled": None},
    "repulsion alone": {"distance": constant(0), "neighbour": None},
    "cells and repulsion": {"neighbour": None},
    "all three": {},
}


def compare(folder: Path | None, **job: Any) -> list[study.Record]:
    data = table_splits.split(folder, **job)
    model = RepulsiveRegressor(repulsion=1, random_state=job["seed"]).fit(data.x, data.y)
    whole, mean, rows = model.predictor_, model.predict(data.new), []
    for name, changes in VARIANTS.items():
        model.predictor_ = replace(whole, **changes)
        prediction = Prediction(mean, *model.predict_interval(data.new, COVERAGE))
        scores = table_splits.scores(data.truth, prediction)
        kept = scores if name == "default" else ("coverage", "interval_score")
        rows.append({"method": name} | {key: scores[key] for key in kept})
    return rows


def main() -> None:
    options = study.arguments(__doc__, folder="holds NAME.csv for the numeric tables")
    jobs = table_splits.jobs(options.folder) + LIVE
    settings = {"regressor": RepulsiveRegressor().get_params(), "coverage": COVERAGE}
    study.run("tables", partial(compare, options.folder), jobs, settings, only=options.only)


if __name__ == "__main__":
    main()
