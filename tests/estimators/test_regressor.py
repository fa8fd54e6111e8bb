import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from tqdm import tqdm

from repulsive import RepulsiveRegressor
from repulsive.estimators import predictor

WEIGHTS_AS_REPEATS = {
    f"check_sample_weight_equivalence_on_{kind}_data": "holds only statistically"
    for kind in ("dense", "sparse")
}


def quick(**options):
    options = {"n_members": 4, "hidden": (16,), "steps": 40, "random_state": 0} | options
    return RepulsiveRegressor(**options)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {"age": rng.integers(80, size=60), "dose": rng.random(60), "flag": rng.random(60) > 0.5}
    )
    return x, x.age / 40 + x.dose + x.flag


@pytest.fixture(scope="module")
def fitted(table):
    return quick().fit(*table)


@parametrize_with_checks([quick()], expected_failed_checks=lambda _: WEIGHTS_AS_REPEATS)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_weights_act_like_repeated_rows():
    x = np.tile(np.linspace(0, 1, 30), 2)[:, None]
    y, weights = np.repeat([0.0, 1.0], 30), np.repeat([1, 3], 30)
    weighted = quick(steps=300).fit(x, y, sample_weight=weights)
    repeated = quick(steps=300).fit(x.repeat(weights, 0), y.repeat(weights))
    for model in weighted, repeated:
        np.testing.assert_allclose(model.predict(x), 0.75, atol=0.08)
        assert model.noise_std_ == pytest.approx((0.75 * 0.25) ** 0.5, rel=0.1)


def test_all_answers_agree_with_the_members(table):
    x, y = table
    model = quick(n_members=5).fit(x, np.c_[y, -1000 * y])
    members, (mean, std) = model.predict_members(x), model.predict(x, return_std=True)
    assert members.shape == (5, 60, 2)
    np.testing.assert_allclose(members.mean(0), mean, rtol=1e-5)
    np.testing.assert_allclose(model.predict(x), mean, rtol=1e-5)
    np.testing.assert_allclose(
        members.var(0) + model.predict_std_parts(x)[1] ** 2, std**2, rtol=1e-4
    )
    np.testing.assert_allclose(np.hypot(*model.predict_std_parts(x)), std)
    ends = [model.predict_interval(x, coverage) for coverage in (0.5, 0.9, 0.999999)]
    assert (np.diff([low for low, _ in ends[::-1]] + [high for _, high in ends], axis=0) > 0).all()
    np.testing.assert_allclose(model.predict(x[:1]), mean[:1], rtol=1e-5)


@settings(max_examples=5)
@given(st.integers(-150, 150), st.integers(-150, 150), st.floats(-1e7, 1e7))
def test_units_and_offsets_do_not_matter(table, fitted, x_power, y_power, offset):
    x, y = (table[0].astype(float) + offset) * 10.0**x_power, (table[1] + offset) * 10.0**y_power
    mean, std = np.divide(quick().fit(x, y).predict(x, return_std=True), 10.0**y_power)
    np.testing.assert_allclose([mean - offset, std], fitted.predict(table[0], True), atol=1e-3)


@pytest.mark.parametrize(
    ("x", "y"),
    [([[1, 5]], [3]), ([[1, 5], [2, 5]], [3, 3]), ([[1, 5]] * 9, [2, 3, 4] * 3)],
    ids=["one row", "constants", "copies"],
)
def test_degenerate_tables(x, y):
    mean, std = quick(steps=200).fit(x, y).predict(x, return_std=True)
    np.testing.assert_allclose(mean, 3, atol=0.1)
    np.testing.assert_allclose(std, np.std(y), rtol=0.3, atol=0.01)


@pytest.mark.parametrize("labels", [["a", "b", "c"], [10, 20, 30]])
def test_reordered_columns_are_refused(table, labels):
    x = table[0].set_axis(labels, axis=1)
    with pytest.raises(ValueError, match="order"):
        quick().fit(x, table[1]).predict(x[labels[::-1]])


def test_model_selection(table):
    search = GridSearchCV(
        make_pipeline(StandardScaler(), quick()), {"repulsiveregressor__steps": [1, 150]}, cv=2
    )
    assert search.fit(*table).best_params_ == {"repulsiveregressor__steps": 150}
    assert cross_validate(quick(steps=150), *table, cv=2)["test_score"].min() > 0.8


def test_an_interrupted_refit_changes_nothing(table, monkeypatch):
    x, y = table
    model = quick().fit(x, y)
    before = model.predict(x, return_std=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(predictor, "_importance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(x[["dose"]], 10 * y)
    np.testing.assert_array_equal(model.predict(x, return_std=True), before)


def test_a_column_that_differs_only_by_rounding_is_constant():
    x = np.c_[np.linspace(0, 1, 20), [0.3, 0.1 + 0.2] * 10]
    model = quick().fit(x, x[:, 0])
    np.testing.assert_allclose(model.predict(x.astype(np.float32)), model.predict(x), atol=1e-3)


def test_a_seed_leaves_global_state_alone_and_none_follows_it(table):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    quick().fit(*table)
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_array_equal(np.random.get_state()[1], before[1])
    results = []
    for seed in 1, 1, 2:
        np.random.seed(seed)
        results.append(quick(random_state=None).fit(*table).predict(table[0])[0])
    assert results[0] == results[1] != results[2]


def test_one_bar_counts_the_whole_fit(table, monkeypatch):
    bars = []

    def bar(name, total, unit, shown):
        bars.append(tqdm(total=total, file=io.StringIO(), disable=False))
        return bars[-1]

    monkeypatch.setattr(predictor, "create_progress_bar", bar)
    for repulsion in 0, 1:
        quick(repulsion=repulsion).fit(*table)
    assert [bar.n / bar.total for bar in bars] == [1, 1]
