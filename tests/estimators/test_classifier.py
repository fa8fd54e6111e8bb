import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks
from test_regressor import WEIGHTS_AS_REPEATS

from repulsive import RepulsiveClassifier, RepulsiveRegressor

ROWS = pd.DataFrame({"dose": [0.0, None, 3.0], "town": ["Oslo", "unseen", "Köln"]})


def quick(**options):
    return RepulsiveClassifier(**{"hidden": (16,), "steps": 30, "random_state": 0} | options)


def answers(model, x):
    return [model.predict_proba(x), model.novelty(x), model.is_novel(x, 0.2)]


def hidden_class(rng, rows, share=0.0):
    """Two known classes, and a new one that only column 1 betrays, among much noise."""
    y, new = rng.integers(2, size=rows), rng.random(rows) < share
    x = rng.normal(size=(rows, 20))
    x[:, 0] += 4 * y
    x[new, 1] += 3
    return x, y, new


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def pooled():
    rng = np.random.default_rng(1)
    (x, y, _), (pool, _, new) = hidden_class(rng, 2500), hidden_class(rng, 1500, 0.3)
    without, with_pool = (quick(steps=1000).fit(x, y, unlabelled=own) for own in (None, pool))
    return without, with_pool, pool, new


@parametrize_with_checks([quick()], expected_failed_checks=lambda _: WEIGHTS_AS_REPEATS)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_pool_reveals_a_class_and_changes_no_probability(pooled, rng):
    without, with_pool, *_ = pooled
    x, _, new = hidden_class(rng, 2000, 0.5)
    before, after = (roc_auc_score(new, model.novelty(x)) for model in (without, with_pool))
    assert before < 0.8 < 0.9 < after  # Column 1 alone would give 0.98.
    assert without.repulsion_ == 0 < with_pool.repulsion_
    np.testing.assert_array_equal(with_pool.predict_proba(x), without.predict_proba(x))


@pytest.mark.parametrize("rate", [0.05, 0.2])
def test_false_alarms_keep_their_rate_on_fresh_rows_and_in_the_pool(pooled, rng, rate):
    without, with_pool, pool, new = pooled
    fresh, error = hidden_class(rng, 5000)[0], np.sqrt(rate * (1 - rate) * (1 / 500 + 1 / 1000))
    for model, known in (without, fresh), (with_pool, fresh), (with_pool, pool[~new]):
        assert model.is_novel(known, rate).mean() == pytest.approx(rate, abs=2.5 * error)


def test_a_pool_with_nothing_new_changes_nothing(pooled):
    rng = np.random.default_rng(1)
    (x, y, _), (pool, *_) = hidden_class(rng, 2500), hidden_class(rng, 1500)
    model = quick(steps=1000).fit(x, y, unlabelled=pool)
    np.testing.assert_array_equal(model.novelty(pool), pooled[0].novelty(pool))


def test_a_far_row_is_novel_even_if_the_pool_has_none_like_it(pooled):
    far = np.zeros((3, 20))
    far[0, 2:], far[1, 0], far[2, 5] = -6, 30, 1e6
    assert all(model.is_novel(far).all() for model in pooled[:2])


def test_probabilities_match_the_true_ones(rng):
    x = rng.normal(size=(3000, 3))
    truth = softmax(1.5 * x, 1)
    y = (truth.cumsum(1) < rng.random((3000, 1))).sum(1)
    model = quick(steps=400).fit(x, y)
    assert np.abs(model.predict_proba(x) - truth).mean() < 0.03
    x[:, 0] = np.nan
    unseen = np.c_[rng.normal(size=(3000, 1)), x[:, 1:]]
    confidence = model.predict_proba(x).max(1).mean()
    chance = softmax(1.5 * unseen, 1)[np.arange(3000), model.predict(x)].mean()
    assert confidence == pytest.approx(chance, abs=0.04)


def test_weights_and_rare_classes(rng):
    x, y = np.r_[np.zeros(600), np.full(6, 3)], np.r_[np.arange(600) % 2, [2] * 6]
    x = np.c_[x + 0.3 * rng.normal(size=606)]
    model = quick(steps=400).fit(x, y, sample_weight=np.where(y == 1, 3, 1))
    np.testing.assert_allclose(model.predict_proba([[0]]), [[0.25, 0.75, 0]], atol=0.06)
    assert model.predict([[3]]) == 2


def test_pixels_need_no_scaling():
    x, y = load_digits(return_X_y=True)
    x, known = np.kron(x.reshape(-1, 8, 8), np.ones((1, 2))).reshape(-1, 128), y < 5
    train = known & (np.arange(len(y)) % 2 == 0)
    raw, scaled = (quick(steps=300).fit(own[train], y[train]) for own in (x, x / 16))
    np.testing.assert_allclose(raw.novelty(x), scaled.novelty(x / 16), atol=1e-6)
    assert raw.score(x[known & ~train], y[known & ~train]) > 0.97
    assert roc_auc_score(~known[~train], raw.novelty(x[~train])) > 0.95


@pytest.mark.parametrize(
    "labels",
    [
        ["ja", "né"],
        [False, True],
        np.array([7, -2], object),
        pd.Categorical(["b", "a"]),
        np.array(["2020", "2021"], "M8[D]"),
    ],
)
def test_frames_and_any_labels_survive_a_file(tmp_path, rng, labels):
    kind = np.arange(80) % 2
    x = pd.DataFrame({"dose": rng.random(80), "town": np.array(["Oslo", "Köln"])[kind]})
    y = pd.Series(labels).iloc[kind]
    model = quick(steps=60).fit(x, y, unlabelled=pl.DataFrame(ROWS.to_dict("list")))
    model.save(tmp_path / "model")
    loaded = RepulsiveClassifier.load(tmp_path / "model")
    assert (loaded.predict(x) == y).all()
    for first, second in zip(answers(model, ROWS), answers(loaded, ROWS), strict=True):
        np.testing.assert_array_equal(first, second)
    with pytest.raises(ValueError, match="not a saved RepulsiveRegressor"):
        RepulsiveRegressor.load(tmp_path / "model")


def test_bad_input_is_named(rng):
    x, y = pd.DataFrame(rng.normal(size=(40, 2)), columns=["a", "b"]), ["u", "v"] * 20
    with pytest.raises(ValueError, match=r"row 39.*unlabelled"):
        quick().fit(x, [*y[:39], None])
    with pytest.raises(ValueError, match="order"):
        quick().fit(x, y, unlabelled=x[["b", "a"]])
    with pytest.raises(ValueError, match="only 8 labelled rows"):
        quick().fit(x, y).is_novel(x)
