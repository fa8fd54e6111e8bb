"""Tables as people hold them give the clean table's model, or a message that names the cell."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.sparse import csr_array

from repulsive import RepulsiveRegressor


def quick():
    return RepulsiveRegressor(4, hidden=(8,), steps=10, random_state=0)


@pytest.fixture(scope="module")
def clean():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "age": rng.integers(80, size=60),
            "dose": np.where(np.arange(60) % 9 == 0, np.nan, rng.integers(1, 999, size=60) / 8),
            "flag": rng.random(60) > 0.5,
            "town": rng.choice(["Oslo", "Köln", None], 60),
            "day": pd.Timestamp("2024") + pd.to_timedelta(rng.integers(900, size=60), "D"),
        }
    )
    y = x.age / 40 + x.flag + (x.town == "Oslo")
    return x, y, quick().fit(x, y)


def as_csv(x):
    return io.StringIO(x.to_csv(index=False))


FORMS = {
    "nullable": pd.DataFrame.convert_dtypes,
    "objects": lambda x: x.astype(object),
    "category": lambda x: x.astype({"town": "category"}),
    "other index": lambda x: x.set_axis(range(200, 140, -1)),
    "list of rows": lambda x: x.to_numpy().tolist(),
    "pandas csv": lambda x: pd.read_csv(as_csv(x)),
    "polars csv": lambda x: pl.read_csv(as_csv(x)),
    "polars dates": lambda x: pl.read_csv(as_csv(x), try_parse_dates=True),
    "time zone": lambda x: x.assign(day=x.day.dt.tz_localize("Etc/GMT-9")),
    "Python dates": lambda x: x.assign(day=x.day.dt.date),
    "decimals": lambda x: x.assign(dose=x.dose.map(Decimal)),
    "marked gaps": lambda x: x.assign(dose=x.dose.map(str).replace("nan", "?")),
    "padded text": lambda x: x.assign(town=x.town + np.resize([" ", ""], len(x))),
    "text ids": lambda x: x.assign(id=[f"user {i}" for i in range(len(x))]),
    "integer ids": lambda x: x.assign(id=np.arange(len(x)) + 1000),
    "constants": lambda x: x.assign(one=1, site="here", empty=np.nan),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_same_model(clean, form):
    x, y, expected = clean
    held = FORMS[form](x)
    model = quick().fit(held, y.convert_dtypes())
    np.testing.assert_allclose(model.predict(held, True), expected.predict(x, True), rtol=1e-9)


def test_a_lone_row_from_a_file_reads_as_in_the_table(clean):
    x, _, model = clean
    x = x.assign(town=None, day=pd.NaT)  # The file gives these columns no type.
    np.testing.assert_allclose(model.predict(pd.read_csv(as_csv(x[:1]))), model.predict(x)[:1])


def test_a_category_of_integers_is_matched_by_value(clean):
    x, y = clean[0][["age"]] % 4, clean[1]
    model = quick().fit(x.astype("category"), y)
    text = quick().fit(x.map("n{}".format), y).predict(x.map("n{}".format))
    np.testing.assert_array_equal(model.predict(x.astype(float)), text)


def test_a_sparse_matrix_is_its_dense_one(clean):
    x, y = np.eye(4)[clean[0].age % 4], clean[1]
    sparse = quick().fit(csr_array(x), y).predict(csr_array(x))
    np.testing.assert_array_equal(sparse, quick().fit(x, y).predict(x))


@pytest.mark.parametrize("cell", [np.inf, "high", "1,5", pd.Timestamp("2020")])
def test_an_odd_cell_among_numbers_is_named(clean, cell):
    x, y, model = clean
    x = x.astype({"dose": object})
    x.loc[7, "dose"] = cell
    for call in lambda: quick().fit(x, y), lambda: model.predict(x):
        with pytest.raises(ValueError, match=r"column 'dose' .* row 7"):
            call()


@pytest.mark.parametrize(
    "column",
    [
        lambda x: x.day.dt.strftime("%d/%m/%Y"),
        lambda x: (1000 + x.age).map("{:,}".format),
        lambda x: x.age.map("${}".format),
    ],
)
def test_ambiguous_text_is_not_taken_for_labels(clean, column):
    x, y, _ = clean
    with pytest.raises(ValueError, match=r"column 'typed' .* Convert"):
        quick().fit(x.assign(typed=column), y)


def test_numbers_are_not_taken_for_dates(clean):
    x, _, model = clean
    with pytest.raises(ValueError, match=r"column 'day' .* date"):
        model.predict(x.assign(day=2024))


def test_a_missing_target_is_named(clean):
    x, y, _ = clean
    with pytest.raises(ValueError, match=r"'y' .* row 3"):
        quick().fit(x, y.where(y.index != 3))
