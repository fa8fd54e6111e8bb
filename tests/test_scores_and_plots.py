import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import integrate, stats
from sklearn.metrics import mean_pinball_loss

from repulsive import History, plots, scores

numbers, spreads = st.floats(-3, 3), st.floats(0.1, 3)


@pytest.fixture
def ax():
    return Figure().subplots()


@given(numbers, numbers, spreads)
def test_crps_is_its_integral(y, mean, std):
    x = np.linspace(0, 30, 20_001)
    below, above = stats.norm.cdf(y - x, mean, std), stats.norm.sf(y + x, mean, std)
    integral = integrate.simpson(below**2 + above**2, x=x)
    assert scores.crps(y, mean, std) == pytest.approx(integral, abs=1e-6)


@given(numbers, numbers, spreads)
def test_the_interval_score_is_two_pinball_losses(y, mean, std):
    losses = [mean_pinball_loss([y], [stats.norm.ppf(q, mean, std)], alpha=q) for q in (0.05, 0.95)]
    assert scores.interval_score(y, mean, std, 0.9) == pytest.approx(20 * sum(losses))


def test_scores_refuse_a_column_against_a_row():
    with pytest.raises(ValueError, match="line up"):
        scores.log_likelihood(np.zeros((3, 1)), np.zeros(3), 1)


@given(st.integers(0, 1000), st.integers(1, 5), st.integers(2, 6))
def test_class_uncertainty_matches_torch_distributions(seed, member_count, class_count):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(member_count, 4, class_count, generator=generator, dtype=torch.float64)
    members = torch.distributions.Categorical(logits=logits)
    mixture = torch.distributions.Categorical(members.probs.mean(0))
    divergence = torch.distributions.kl_divergence(members, mixture).mean(0)
    assert scores.predictive_entropy(members.probs) == pytest.approx(mixture.entropy().numpy())
    assert scores.mutual_information(members.probs) == pytest.approx(divergence.numpy())


def test_mutual_information_separates_disagreement_from_noise():
    probabilities = [[[1, 0], [0.5, 0.5], [1, 0]], [[0, 1], [0.5, 0.5], [1, 0]]]
    assert scores.predictive_entropy(probabilities) == pytest.approx([np.log(2), np.log(2), 0])
    assert scores.mutual_information(probabilities) == pytest.approx([np.log(2), 0, 0])


def test_class_uncertainty_accepts_bfloat16_with_gradients():
    probabilities = torch.zeros(2, 1, 3, dtype=torch.bfloat16, requires_grad=True).softmax(-1)
    assert scores.predictive_entropy(probabilities) == pytest.approx([np.log(3)])


@pytest.mark.parametrize("score", [scores.predictive_entropy, scores.mutual_information])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[[2.0, -1.0]]], r"minimum of -1 .*logits\.softmax"),
        ([[[0.9, 0.8]]], r"sums from 1\.7 .*logits\.softmax"),
        ([[0.5, 0.5]], r"\(members, rows, classes\).*got \(1, 2\)"),
        ([[[1.0]]], "2 classes"),
        (np.empty((0, 1, 2)), "1 member"),
        ([[[np.nan, 1.0]]], "finite"),
    ],
)
def test_class_uncertainty_rejects_invalid_probabilities(score, values, message):
    with pytest.raises(ValueError, match=message):
        score(values)


def test_the_band_spans_two_sds_in_the_order_of_x(ax):
    plots.band([1, 0], torch.tensor([[[4.0], [0]], [[6], [0]]]), ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[0, 0], [1, 5]])
    assert set(map(tuple, ax.collections[0].get_paths()[0].vertices)) == {(0, 0), (1, 3), (1, 7)}
    with pytest.raises(ValueError, match="one output"):
        plots.band([1, 0], np.ones((3, 2, 2)), ax=ax)


@pytest.mark.parametrize("std", [1, 0.5])
def test_calibration_shows_the_true_coverage(ax, std):
    y = stats.norm.ppf(np.linspace(0, 1, 2001)[1:-1])
    stated, observed = plots.calibration(y, 0 * y, std + 0 * y, ax=ax).lines[1].get_data()
    exact = 2 * stats.norm.cdf(std * stats.norm.ppf((1 + stated) / 2)) - 1
    np.testing.assert_allclose(observed, exact, atol=0.002)


def test_the_learning_curve_has_students_interval(ax):
    returns = np.array([[1.0], [2], [6]])
    edges = plots.learning_curve(returns, ax=ax).collections[0].get_paths()[0].vertices[:, 1]
    expected = stats.ttest_1samp(returns[:, 0], 0).confidence_interval()
    assert (edges.min(), edges.max()) == pytest.approx(expected)


def test_the_history_shows_the_terms_that_exist(ax):
    error = torch.tensor([[4.0, 2], [5, 1], [9, 3]])
    (line,) = plots.loss_history(History(error, 0 * error), ax=ax).lines
    assert (line.get_label(), list(line.get_ydata())) == ("error", [5, 2])
