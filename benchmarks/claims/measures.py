"""From what an experiment trained to the numbers that its claims are judged on."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.study import Record
from repulsive import Ensemble, Rollouts, paper, scores

UNSEEN = np.linspace(0, 0.5, 101)[1:]
PAIRS_TIMED = 7


def of_functions(ensemble: Ensemble, x: Any, y: Any) -> Record:
    """Scores at the data, and on the unseen half of the paper's curve."""
    at_data, unseen = (ensemble(inputs)[..., 0].numpy() for inputs in (x, UNSEEN))
    mean, sd, truth = unseen.mean(0), unseen.std(0), paper.truth(UNSEEN)
    return {
        "training RMSE": _rmse(at_data, y),
        "sd unseen": float(sd.mean()),
        "coverage": float(np.mean(np.abs(truth - mean) <= 2 * sd)),
        "CRPS": float(scores.crps(truth, mean, sd).mean()),
    }


def of_ends(ensemble: Ensemble, reference: Ensemble) -> Record:
    """Where the functions end, at x = 1."""
    ends, centre = ensemble([1.0]).numpy().ravel(), reference([1.0]).item()
    return {
        "outside": float(np.mean((ends < -1) | (ends > 2))),
        "reference": centre,
        "distance": float(np.median(np.abs(ends - centre))),
    }


def of_maps(maps: np.ndarray, rewards: np.ndarray, seen: np.ndarray) -> Record:
    """Scores of predicted rewards, ``(members, cells)``, on the seen cells and on the others."""
    unseen = maps[:, ~seen]
    return {
        "RMSE": _rmse(maps[:, seen], rewards[seen]),
        "optimism": float((unseen.mean(0) + unseen.std(0)).mean()),
    }


def of_runs(rollouts: Rollouts) -> Record:
    """Each run's success, and its mean discounted return."""
    return {
        "success": paper.has_succeeded(rollouts)[:, -1].tolist(),
        "return": rollouts.discounted(0.99).mean(1).tolist(),
    }


def of_cost(train: Callable[[bool], Any]) -> Record:
    """The time of ``train(False)``, and how much longer ``train(True)`` takes, on one thread.

    The two alternate and processor time is counted, so other busy programs disturb it least.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        pairs = [[_seconds(train, repel) for repel in (False, True)] for _ in range(PAIRS_TIMED)]
    finally:
        torch.set_num_threads(threads)
    plain, repelled = np.transpose(pairs)
    low, extra, high = np.quantile(repelled / plain - 1, [0.25, 0.5, 0.75]).tolist()
    return {"seconds": float(np.median(plain)), "extra": extra, "quartiles": [low, high]}


def _seconds(train: Callable[[bool], Any], repel: bool) -> float:
    start = time.process_time()
    train(repel)
    return time.process_time() - start


def _rmse(predictions: np.ndarray, targets: np.ndarray) -> float:
    return float(np.sqrt(((predictions - targets) ** 2).mean(1)).mean())
