"""The predictive distribution, against tables whose true distribution is known."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from repulsive import RepulsiveRegressor
from repulsive.estimators.folds import deal, near_copies
from repulsive.estimators.robust import is_wild
from repulsive.estimators.target import Warp

OLD, NEW = slice(600), slice(600, None)


def fitted(x, y, groups=None, **options):
    options = {"n_members": 8, "hidden": (32,), "steps": 400, "random_state": 0} | options
    return RepulsiveRegressor(**options).fit(x, y, groups=groups)


def coverage(model, x, y):
    low, high = model.predict_interval(x, 0.9)
    return np.mean((low <= y) & (y <= high))


def error(model, x, y):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def shops():
    """Noise of 0.3, twelve shops with effects of 1, and two columns that never change."""
    rng = np.random.default_rng(1)
    shop = rng.integers(12, size=2000)
    x = pd.DataFrame(rng.normal(size=(2000, 2)), columns=["a", "b"])
    x = x.assign(shop=[f"s{i}" for i in shop], tax=0, land="here")
    effect = stats.zscore(rng.normal(size=12))[shop]
    y = (2 * x.a + effect + 0.3 * rng.normal(size=2000)).to_numpy()
    return x, y, fitted(x[OLD], y[OLD])


def test_ordinary_rows_get_the_true_noise_and_far_ones_doubt(shops):
    x, y, model = shops
    assert coverage(model, x[NEW], y[NEW]) == pytest.approx(0.9, abs=0.04)
    assert model.noise_std_ == pytest.approx(0.3, rel=0.2)
    near, far = model.predict_std_parts(x[:2].assign(a=[0, 6]))[0]
    assert far > 10 * near


@pytest.mark.parametrize(
    ("change", "unexplained"), [({"a": np.nan}, 2), ({"b": np.nan}, 0), ({"shop": "new"}, 1)]
)
def test_an_unknown_cell_adds_what_its_column_explained(shops, change, unexplained):
    x, _, model = shops
    std = model.predict(x[NEW].assign(**change), return_std=True)[1]
    assert np.median(std) == pytest.approx(np.hypot(unexplained, 0.3), rel=0.25)


def test_a_few_missing_labels_do_not_teach_that_a_gap_is_harmless(shops):
    x, y, _ = shops
    model = fitted(x[OLD].assign(shop=x.shop[OLD].mask(np.arange(600) < 8)), y[OLD])
    std = model.predict(x[NEW].assign(shop=None), return_std=True)[1]
    assert np.median(std) == pytest.approx(np.hypot(1, 0.3), rel=0.25)


@pytest.mark.parametrize("change", [{"tax": 1}, {"land": "there"}, {"b": 9999}])
def test_a_surprising_cell_widens_the_interval_and_keeps_the_mean(shops, change):
    x, y, model = shops
    assert error(model, x[NEW].assign(**change), y[NEW]) < 0.45
    assert model.predict(x[NEW].assign(**change), return_std=True)[1].min() > y.std()


def test_the_noise_follows_the_inputs_and_their_gaps(rng):
    x = rng.uniform(size=(3000, 2))
    noise = 0.05 + 0.5 * x[:, 0]
    y = 6 * x[:, 1] + noise * rng.normal(size=3000)
    gap = rng.random(3000) < 0.15
    x[gap, 1] = np.nan
    model = fitted(x[:1500], y[:1500], steps=1000)
    ratio = model.predict(x, return_std=True)[1] / np.hypot(noise, gap * 6 / 12**0.5)
    for rows in gap, ~gap & (x[:, 0] < 0.3), ~gap & (x[:, 0] > 0.7):
        assert np.median(ratio[rows]) == pytest.approx(1, abs=0.25)


def test_a_lognormal_target_gets_its_mean_and_its_quantiles(rng):
    x = rng.normal(size=(1500, 2))
    model = fitted(x, np.exp(x[:, 0] + 0.8 * rng.normal(size=1500)))
    truth = stats.lognorm(0.8, scale=np.exp(x[:, 0]))
    expected = truth.mean(), truth.std(), *truth.interval(0.9)
    ratios = np.divide([*model.predict(x, True), *model.predict_interval(x, 0.9)], expected)
    np.testing.assert_allclose(np.median(ratios, 1), 1, atol=0.15)
    odd = [[-15, 0], [15, 0]]
    assert model.predict_interval(odd, 0.999)[0].min() > 0
    assert model.predict(odd).max() < 20 * truth.ppf(0.9).max()


@pytest.mark.parametrize(
    ("draw", "size"),
    [
        (lambda rng, p: rng.random(len(p)) < p, 1),
        (lambda rng, p: (rng.random(len(p)) < p / 2) * rng.gamma(2, 50, len(p)), 50),
        (lambda rng, p: rng.poisson(p), 1),
    ],
    ids=["yes or no", "mostly zero", "counts"],
)
def test_the_mean_is_right_where_the_median_is_far_from_it(rng, draw, size):
    x = rng.normal(size=(4000, 2))
    chance = stats.logistic.cdf(x[:, 0])
    ratio = fitted(x, draw(rng, chance), steps=1000).predict(x) / (size * chance)
    for rows in x[:, 0] < -0.5, x[:, 0] > 0.5:
        assert np.median(ratio[rows]) == pytest.approx(1, abs=0.15)


def test_the_noise_leans_each_rows_own_way(rng):
    x = rng.normal(size=(3000, 2))
    model = fitted(x, x[:, 0] + np.sign(x[:, 1]) * (rng.exponential(size=3000) - 1), steps=1500)
    at = [[0, -1], [0, 1]]
    np.testing.assert_allclose(model.predict(at), 0, atol=0.15)
    leaning = np.sum(model.predict_interval(at, 0.9), 0)  # Of an exponential's: 1.05.
    assert leaning[0] < -0.15 < 0.15 < leaning[1]


def test_wild_values_do_no_harm(shops):
    x, y, clean = shops
    spoilt_x, spoilt_y = x[OLD].copy(), y[OLD].copy()
    spoilt_x.loc[:2, "a"], spoilt_y[5:9] = [99_999, -1e12, 80], [9999, -999, 200, 15]
    with pytest.warns(UserWarning, match="3 of the rows .* row 5"):
        model = fitted(spoilt_x, spoilt_y)
    assert error(model, x[NEW], y[NEW]) < 1.15 * error(clean, x[NEW], y[NEW])
    assert model.noise_std_ == pytest.approx(0.3, rel=0.3)
    assert coverage(model, x[NEW].assign(a=x.a + 5), y[NEW] + 10) > 0.85


def test_rare_large_targets_that_a_column_explains_are_kept(rng):
    x = np.c_[rng.normal(size=600), np.arange(600) % 40 == 0]
    model = fitted(x, x[:, 0] + 100 * x[:, 1] + 0.3 * rng.normal(size=600))
    assert model.predict([[0, 1]]) == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize("tail", [stats.lognorm(1.5), stats.t(2), stats.pareto(2)])
def test_a_real_heavy_tail_is_not_wild(rng, tail):
    assert np.mean([is_wild(tail.rvs(500, random_state=rng)).any() for _ in range(100)]) < 0.1


@given(st.integers(0, 1000), st.floats(0.3, 3), st.floats(0, 0.6))
def test_a_warp_is_undone_and_stays_above_zero(seed, width, zeros):
    rng = np.random.default_rng(seed)
    y = np.exp(width * rng.normal(size=400)) * (rng.random(400) >= zeros)
    warp = Warp.learn(y)
    np.testing.assert_allclose(warp.undo(warp.apply(y).astype(float)), y, rtol=1e-3, atol=1e-3)
    values = warp.undo(np.linspace(-50, 50, 101))
    assert (np.diff(values) >= 0).all()
    assert warp.shift is None or values.min() >= 0


def test_thousands_of_labels_are_learnt_in_a_few_inputs(rng):
    label = rng.integers(1500, size=9000)
    x = pd.DataFrame({"label": pd.Categorical(label), "a": rng.normal(size=9000)})
    y = 3 * x.a + rng.normal(size=1500)[label] + 0.3 * rng.normal(size=9000)
    model = fitted(x[:7500], y[:7500])
    assert error(model, x[7500:], y[7500:]) < 0.6
    assert coverage(model, x[7500:], y[7500:]) == pytest.approx(0.9, abs=0.04)
    assert model.predictor_.examples.shape[1] < 40


def test_a_counter_that_matters_and_a_weekday_are_used(rng):
    day = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(700, size=900), "D")
    x = pd.DataFrame({"counter": rng.permutation(900), "day": day})
    y = x.counter / 300 + 2 * (day.day_of_week > 4)
    assert error(fitted(x[OLD], y[OLD]), x[NEW], y[NEW]) < 0.2


def test_groups_give_the_noise_of_a_new_subject(rng):
    subject = np.arange(60).repeat(10)
    x = np.c_[rng.normal(size=(60, 4))[subject], rng.normal(size=600)]
    y = x[:, 4] + stats.zscore(rng.normal(size=60))[subject] + 0.1 * rng.normal(size=600)
    assert fitted(x, y, [f"s{i}" for i in subject]).noise_std_ == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("jitter", [0, 1e-4, 0.02])
def test_near_copies_share_a_fold(rng, jitter):
    rows = np.tile(rng.normal(size=(40, 6)), (10, 1)) + jitter * rng.normal(size=(400, 6))
    folds = deal(near_copies(rows[:, 1:], rows[:, :1], rng), 4, rng).reshape(10, 40)
    assert (folds == folds[0]).all()
    assert np.bincount(folds[0]).tolist() == [10] * 4


@pytest.mark.parametrize("copies", [1, 3])
def test_replicates_of_a_few_settings_show_the_true_noise(rng, copies):
    setting = rng.integers(5, size=200)
    x, y = np.eye(5)[setting], 3 * setting + 0.5 * rng.normal(size=200)
    model = fitted(x.repeat(copies, 0), y.repeat(copies))
    assert model.noise_std_ == pytest.approx(0.5, rel=0.2)


def test_a_new_combination_is_widened_and_repulsion_adds_to_that(rng):
    x = rng.uniform(-1, 1, (300, 1)) + 0.05 * rng.normal(size=(300, 2))
    y, at = x.sum(1) + 0.1 * rng.normal(size=300), [[0.5, 0.5], [0.8, -0.8]]
    models = [fitted(x, y, steps=1000, **own) for own in ({"widening": 1}, {}, {"repulsion": 5})]
    for less, more in pairwise(models):
        np.testing.assert_array_equal(less.predict(at), more.predict(at))
        usual, new = more.predict_std_parts(at)[0] / less.predict_std_parts(at)[0]
        assert usual < 1.1 < 1.4 < new


def test_equal_targets_still_leave_doubt_far_away(rng):
    model = fitted(rng.normal(size=(3, 4)), np.ones(3))
    assert model.predict([[5] * 4, [100] * 4], return_std=True)[1].min() > 0.3
