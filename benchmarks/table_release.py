"""Release 0.1.0 in the table study, behind the encoder and imputer that its manual advised.

With that release's ``repulsive`` folder in OLD, run
``PYTHONPATH=OLD:. python -P -m benchmarks.table_release FOLDER``.
"""

from functools import partial
from pathlib import Path
from typing import Any

from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from benchmarks import study, table_splits
from benchmarks.table_rivals import dates_as_numbers, gaussian
from benchmarks.table_splits import Prediction, Split
from repulsive import RepulsiveRegressor


def release(data: Split, seed: int) -> Prediction:
    columns = make_column_transformer(
        (
            OneHotEncoder(sparse_output=False, handle_unknown="ignore"),
            make_column_selector(dtype_exclude="number"),
        ),
        remainder=SimpleImputer(strategy="median", add_indicator=True),
    )
    model = make_pipeline(columns, RepulsiveRegressor(random_state=seed))
    model.fit(dates_as_numbers(data.x), data.y)
    return gaussian(*model.predict(dates_as_numbers(data.new), return_std=True))


def compare(folder: Path, **job: Any) -> list[study.Record]:
    data = table_splits.split(folder, **job)
    return [table_splits.timed("release 0.1", partial(release, data, job["seed"]), data.truth)]


def main() -> None:
    folder = study.arguments(__doc__, folder="holds NAME.csv for the numeric tables").folder
    if not RepulsiveRegressor.__module__.startswith("repulsive.tabular"):
        raise SystemExit(f"this is not release 0.1.0.\n\n{__doc__}")
    study.run("table_release", partial(compare, folder), table_splits.jobs(folder), {})


if __name__ == "__main__":
    main()
