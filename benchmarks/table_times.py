"""The regressor's time beside its rivals', in one run, on the tables that give 5,000 rows."""

from functools import partial
from pathlib import Path

from benchmarks import study, table_rivals, table_splits
from benchmarks.table_splits import COVERAGE, Prediction, Split
from repulsive import RepulsiveRegressor

NAMES = ("diamonds", "txhousing", "CPS1988", "hotel_rates", "gss_wages", "power")


def default(data: Split, seed: int) -> Prediction:
    model = RepulsiveRegressor(random_state=seed).fit(data.x, data.y)
    return Prediction(model.predict(data.new), *model.predict_interval(data.new, COVERAGE))


def race(folder: Path, name: str) -> list[study.Record]:
    data = table_splits.split(folder, name, "random", number=0, seed=0)
    field = {"default": default, "CatBoost": table_rivals.catboost, "NGBoost": table_rivals.ngboost}
    rows = [table_splits.timed(n, partial(f, data, 0), data.truth) for n, f in field.items()]
    return [{key: row[key] for key in ("method", "seconds")} for row in rows]


def main() -> None:
    folder = study.arguments(__doc__, folder="holds NAME.csv for the numeric tables").folder
    study.run("table_times", partial(race, folder), [{"name": name} for name in NAMES], {})


if __name__ == "__main__":
    main()
