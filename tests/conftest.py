import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("oracle")
hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=20, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

import oracle  # noqa: E402

import repulsive  # noqa: E402


@pytest.fixture
def rows():
    """Twelve rows of two columns, in float64."""
    x = oracle.draw_normal(12, 2)
    return x, x[:, :1].sin() + x[:, 1:] ** 2 / 2


@pytest.fixture(params=oracle.PATHS)
def path(request):
    """Each setting of ``replay`` and ``vectorize``."""
    return oracle.PATHS[request.param]


@pytest.fixture(params=["replay", "no_replay", "no_vectorize"])
def explicit_path(request):
    """One setting for each path, which custom code takes too."""
    return oracle.PATHS[request.param]


@pytest.fixture(params=["fit", "trainer"])
def train(request):
    """Each entry point, with the signature of ``fit``."""
    return repulsive.fit if request.param == "fit" else oracle.train_stepwise


@pytest.fixture
def set_thread_count():
    """``torch.set_num_threads``, for the duration of one test."""
    thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(thread_count)
