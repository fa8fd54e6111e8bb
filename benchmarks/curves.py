"""A fair fight in one dimension: many draws of data that leave an edge or a gap unseen."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from benchmarks import study
from repulsive import (
    Anchored,
    Bootstrap,
    LogUniform,
    NearData,
    RandomizedPrior,
    Repulsive,
    RepulsiveRegressor,
    cosine,
    fit,
    mlp,
    paper,
    scores,
)
from repulsive.estimators.committee import ACTIVATIONS

FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "bimodal": paper.truth,
    "wave": lambda x: np.sin(9 * x) / 2 + x,
    "kink": lambda x: 1 - 4 * np.abs(x - 0.1),
    "cubic": lambda x: (2 * x) ** 3,
}
LAYOUTS = ("edge", "gap")
ROWS, NOISE, DRAWS, MEMBERS = 20, 0.03, 20, 16
TUNING_SEEDS = [1000, 1001, 1002, 1003]
TRAINING = {"steps": 1500, "lr": cosine(1e-2, 1500), "batch_size": 64}
WIDENINGS = (1, 1.5, 2, 3, 5)
# One setting of each rival is tuned, over four values.
KNOBS: dict[str, tuple[float, ...]] = {
    "deep ensemble": (0, 0.03, 0.1, 0.3),  # weight decay
    "dropout": (0.05, 0.2, 0.5, 0.7),  # rate
    "bootstrap": (0, 0.03, 0.1, 0.3),  # weight decay
    "anchoring": (1e-4, 3e-3, 0.1, 3),  # strength
    "wide anchoring": (4, 16, 64, 256),  # first layer's prior variance
    "randomized prior": (3, 10, 30, 100),  # scale
    "repulsion": (0.1, 0.3, 1, 3),  # largest sigma
    "GP": (0.5, 1.5, 2.5, 10),  # Matérn smoothness
}
DEFAULTS: dict[str, dict[str, float]] = {"default": {}, "default, repelled": {"repulsion": 1}}
Band = tuple[np.ndarray, np.ndarray, Any]


def draw(function: str, layout: str, seed: int) -> tuple[np.ndarray, ...]:
    """Training ``x`` and ``y``, then the same from the unseen stretch. Both are noisy."""
    rng = np.random.default_rng(seed)
    u = rng.random(ROWS)
    if layout == "edge":
        x, unseen = (u - 1) / 2, np.linspace(0, 0.5, 101)[1:]
    else:
        x, unseen = 0.6 * u - 0.5 + 0.4 * (u > 0.5), np.linspace(-0.2, 0.2, 100)
    y, y_unseen = (FUNCTIONS[function](at) + NOISE * rng.normal(size=len(at)) for at in (x, unseen))
    return x, y, unseen, y_unseen


def sampled_functions(method: str, knob: float, x: Any, y: Any, at: Any, seed: int) -> np.ndarray:
    """``(draws, members, points)`` from standardised draws, with the regressor's networks."""
    x, y, at = (torch.as_tensor(a).repeat_interleave(MEMBERS // 2, 0) for a in (x, y, at))
    halves = []
    for kind, activation in enumerate(ACTIVATIONS):
        rate = knob if method == "dropout" else 0
        make = partial(mlp, 1, 1, activation=activation, dropout=rate, fixed_mask=True)
        options = TRAINING | {"members": len(x), "per_member": True, "progress": False}
        train = partial(fit, make, x, y, seed=seed + 10_000 * kind, **options)
        if method == "repulsion":
            reference = train(seed=seed + 20_000)
            ensemble = train(Repulsive(reference, NearData(2.0), bandwidth=LogUniform(1e-3, knob)))
        elif method == "wide anchoring":
            ensemble = train(Anchored(0.01, paper.wide_prior(knob)))
        elif method == "anchoring":
            ensemble = train(paper.MeanAnchored(knob))
        elif method == "randomized prior":
            ensemble = train(RandomizedPrior(knob))
        else:
            decay = 0 if method == "dropout" else knob
            ensemble = train(Bootstrap() if method == "bootstrap" else None, weight_decay=decay)
        halves.append(ensemble(at, per_member=True).view(-1, MEMBERS // 2, at.shape[1]))
    return torch.cat(halves, 1).numpy()


def bands(method: str, knob: float, x: Any, y: Any, at: Any, seeds: list[int]) -> list[Band]:
    """Each draw's mean, spread and noise. Neural rivals are told the true noise."""
    if method in DEFAULTS:
        models = (
            RepulsiveRegressor(random_state=seed, **DEFAULTS[method]).fit(a[:, None], b)
            for seed, a, b in zip(seeds, x, y, strict=True)
        )
        return [
            (model.predict(new), *model.predict_std_parts(new))
            for model, new in zip(models, at[..., None], strict=True)
        ]
    x, at = ((values - x.mean(1)[:, None]) / x.std(1)[:, None] for values in (x, at))
    if method == "GP":
        kernel = ConstantKernel() * Matern(nu=knob) + WhiteKernel(0.01)
        gp = GaussianProcessRegressor(
            kernel, normalize_y=True, n_restarts_optimizer=2, random_state=0
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return [
                (*gp.fit(a, b).predict(new, return_std=True), 0)
                for a, b, new in zip(x[..., None], y, at[..., None], strict=True)
            ]
    centre, scale = y.mean(1)[:, None], y.std(1)[:, None]
    functions = sampled_functions(method, knob, x, (y - centre) / scale, at, seeds[0])
    return [(f.mean(0), f.std(0), NOISE) for f in centre[:, None] + scale[:, None] * functions]


def contest(method: str, knob: float, tasks: list[list[Any]]) -> list[study.Record]:
    """Scores on the unseen stretch of each ``[function, layout, seed]``, at each widening."""
    x, y, at, truth = map(np.stack, zip(*(draw(*task) for task in tasks), strict=True))
    results = bands(method, knob, x, y, at, [seed for *_, seed in tasks])
    return [
        {"function": function, "layout": layout, "seed": seed}
        | {
            name: [float(score(y, mean, np.hypot(w * spread, noise)).mean()) for w in WIDENINGS]
            for name, score in [("crps", scores.crps), ("coverage", scores.covered)]
        }
        for (function, layout, seed), y, (mean, spread, noise) in zip(
            tasks, truth, results, strict=True
        )
    ]


def main() -> None:
    only = study.arguments(__doc__).only
    settings = {"rows": ROWS, "noise": NOISE, "members": MEMBERS, "widenings": WIDENINGS}
    tasks = list(map(list, product(FUNCTIONS, LAYOUTS, TUNING_SEEDS)))
    jobs = [{"method": m, "knob": knob, "tasks": tasks} for m in KNOBS for knob in KNOBS[m]]
    chosen = {name: {"knob": 0, "knob_if_widened": 0, "widening": 1} for name in DEFAULTS}
    tuning = study.run("curves_tuning", contest, jobs, settings, only=only)
    for method, rows in tuning.groupby("method"):
        crps = np.stack([np.mean(list(own.crps), 0) for _, own in rows.groupby("knob")])
        knob, widening = np.unravel_index(crps.argmin(), crps.shape)
        chosen[method] = {
            "knob": KNOBS[method][crps[:, 0].argmin()],
            "knob_if_widened": KNOBS[method][knob],
            "widening": WIDENINGS[widening],
        }
    jobs = [
        {"method": method, "knob": knob, "tasks": [[*task, seed] for seed in range(DRAWS)]}
        for method, choice in chosen.items()
        for knob in sorted({choice["knob"], choice["knob_if_widened"]})
        for task in product(FUNCTIONS, LAYOUTS)
    ]
    study.run("curves", contest, jobs, settings | {"chosen": chosen}, only=only)


if __name__ == "__main__":
    main()
