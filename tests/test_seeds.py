"""The seed determines the result, and the global generators are restored."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from oracle import assert_same_state, create_all_methods, make_mlp
from torch import nn

from repulsive import fit, mlp


def make_from_global_generators():
    return mlp(2, 1, (8 + 0 * random.randrange(9),), dropout=np.random.uniform(0.1, 0.2))


def draw_global_samples(action):
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    action()
    return torch.rand(1).item(), np.random.rand(), random.random()


def test_seed_determines_result_and_global_generators_are_restored(rows, explicit_path):
    def fit_and_predict(seed):
        options = {"members": 2, "steps": 9, "batch_size": 4, "seed": seed} | explicit_path.options
        return fit(make_from_global_generators, *rows, create_all_methods(), **options)(rows[0])

    assert draw_global_samples(lambda: fit_and_predict(0)) == draw_global_samples(lambda: None)
    expected = fit_and_predict(3)
    torch.manual_seed(2), np.random.seed(2), random.seed(2)
    assert torch.equal(fit_and_predict(3), expected)
    assert not torch.equal(fit_and_predict(4), expected)


@pytest.mark.parametrize("batch_size", [None, 5])
def test_paths_draw_same_dropout_masks_batches_and_points(rows, path, batch_size):
    make, options = partial(make_mlp, dropout=0.5), {"members": 3, "steps": 7}
    methods = create_all_methods()[1:]
    actual = fit(make, *rows, methods, batch_size=batch_size, **options, **path.options)
    path.assert_taken(actual)
    expected = fit(make, *rows, methods, batch_size=batch_size, vectorize=False, **options)
    assert_same_state(actual, expected)


def test_concurrent_fits_are_reproducible(rows, explicit_path, train):
    def run_training(seed):
        options = {"members": 3, "steps": 9, "seed": seed} | explicit_path.options
        return train(partial(make_mlp, dropout=0.3), *rows, create_all_methods()[2:], **options)

    def run_concurrently(seed):
        barrier.wait(30)
        return run_training(seed)

    barrier, state = threading.Barrier(3), torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        ensembles = list(pool.map(run_concurrently, range(3)))
    assert torch.equal(torch.get_rng_state(), state)
    for seed, ensemble in enumerate(ensembles):
        explicit_path.assert_taken(ensemble)
        assert_same_state(ensemble, run_training(seed), 0)


class LateDropout(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("call_count", torch.tensor(0))

    def forward(self, x):
        is_active = self.call_count.add_(1) > 3
        return super().forward(nn.functional.dropout(x, 0.5) if is_active else x)


def test_seed_determines_draws_that_begin_after_first_step(rows):
    state = torch.get_rng_state()
    first = fit(LateDropout, *rows, members=2, steps=6)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert_same_state(fit(LateDropout, *rows, members=2, steps=6), first, 0)


def test_python_draws_differ_between_members_and_steps(rows):
    class RandomGain(nn.Linear):
        def __init__(self):
            super().__init__(2, 1)
            nn.init.ones_(self.weight), nn.init.ones_(self.bias)

        def forward(self, x):
            return super().forward(x * random.random())

    assert len(fit(RandomGain, *rows, members=3, steps=5).history.error.unique()) == 15
