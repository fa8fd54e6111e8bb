"""``fit``: from a user's factory, data and method to a trained ensemble."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from repulsive.engine.batches import (
    create_batch,
    iterate_minibatches,
    iterate_redraws,
)
from repulsive.engine.fingerprint import is_allow_listed
from repulsive.engine.initialization import Method
from repulsive.engine.loop import Feed, Loop
from repulsive.engine.member import (
    ErrorFunction,
    Member,
    get_trainable_parameters,
)
from repulsive.engine.optimizers import OptimizerConfig
from repulsive.ensemble import Ensemble
from repulsive.losses import squared_error
from repulsive.methods import IdleWarning
from repulsive.progress import create_progress_bar
from repulsive.run import Schedule, TrainingRun, evaluate_schedule
from repulsive.validation import check_count, check_positive


def fit(
    make: Callable[[], nn.Module] | Ensemble,
    x: Any,
    y: Any,
    method: Method | Sequence[Method] | None = None,
    *,
    members: int | None = None,
    steps: int = 2000,
    seed: int = 0,
    batch_size: int | None = None,
    lr: Schedule = None,
    weight_decay: float | None = None,
    weights: Any = None,
    per_member: bool = False,
    error: ErrorFunction = squared_error,
    optimizer: Callable[..., torch.optim.Optimizer] | None = None,
    backbone: nn.Module | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    replay: bool | None = None,
    vectorize: bool = True,
    progress: bool = True,
) -> Ensemble:
    """Train many networks at once. Each ends as if it had been trained alone.

    Args:
        make: Returns a new module at each call. Or an ensemble, to train copies of it further,
            with new batches and new optimisers.
        x: Inputs, ``(rows, ...)``, as a tensor, an array, a list or a data frame. A mapping of
            tensors is passed as keyword arguments, and a tuple of tensors as positional ones.
            Floats get the network's dtype, and ``(rows,)`` of them means one column. Integers stay
            integers, unless the network raises on them. The ensemble remembers a data frame's
            column names, and reads later frames by them.
        y: Targets, ``(rows, ...)``, or a mapping or tuple of them for your ``error``.
        method: What makes the members differ, or a list of such. None gives a plain ensemble.
        members: The number of networks. By default 20, or as many as the ensemble has.
        steps: The number of optimiser steps.
        seed: Determines everything that is random. Global random state is restored afterwards.
        batch_size: Rows in each step, shuffled for each member. By default, all rows.
            Above 131,072 rows, batches are drawn with replacement.
        lr: The learning rate, or a function from the step's index to it, which is called before
            each step. The default is the optimiser's own: 0.001 for Adam. Each parameter group
            follows it as ``optimizer`` sets.
        weight_decay: Passed to the optimiser. With the default one, it is AdamW's decay, and 0
            unless given.
        weights: The rows' weights, ``(rows,)`` or ``(members, rows)``. Only ratios matter, and
            rows of weight 0 are left out.
        per_member: Whether ``x`` and ``y`` are ``(members, rows, ...)``, a data set for each
            member. Pad short ones with rows of weight 0.
        error: ``(outputs, targets) -> error of each row``, for one member. Without weights or a
            bootstrap it may return their mean, as PyTorch's losses do. It gets the network's
            outputs unchanged. A single target for each row gets the shape of a single output, and
            integer targets are converted if it raises on them. A callable object is copied for
            each member, and a function is simply called.
        optimizer: Makes an optimiser from a list of one member's trainable parameters, like
            ``torch.optim.SGD``. Default: Adam.
        backbone: A module that maps ``x`` to features, which the networks then take. It is frozen,
            runs in eval mode, and is stored and evaluated once for all members, on batches of
            rows, which it must treat independently.
        dtype: The floating type to train in. By default, the module's.
        device: Where to train. By default, where the module is.
        replay: Whether to record a step and repeat it without Python, which is faster. By default,
            only if all of its code is PyTorch's or this library's. True declares that yours is
            pure: it runs the same operations at every step, and has no side effects. False never
            replays. The ensemble's ``training_path`` tells what happened.
        vectorize: False trains each member on its own module, as a plain loop does.
        progress: Show a progress bar once the fit has taken three seconds.

    Returns:
        An :class:`Ensemble` in eval mode.

    Raises:
        ValueError: For NaN, shapes that do not match, or an invalid setting.
        DivergedError: If a member's loss diverges.
        KeyboardInterrupt: Its ``ensemble`` attribute holds the members after the last whole step,
            or None if training had not begun.

    Warns:
        IdleWarning: If repulsion never acted.
    """
    check_count("steps", steps)
    check_count("batch_size", 1 if batch_size is None else batch_size)
    check_positive("lr", 1 if lr is None or callable(lr) else lr)
    with torch.inference_mode(False), _set_default_ensemble():
        run = TrainingRun(
            make, method, members=members, seed=seed, error=error, backbone=backbone, dtype=dtype,
            optimizer=OptimizerConfig(optimizer, weight_decay), device=device, replay=replay,
            vectorize=vectorize, is_streaming=False,
        )  # fmt: skip
        data = run.convert_data(x, y, weights, per_member)
        if data.weights is not None and not data.weights.any(-1).all():
            raise ValueError("weights must not be all zero for any member")
        run.assign_rows(data)
        run.apply_methods(run.methods)
        batch = create_batch(data, [member.weights for member in run.members], batch_size)
        first_lr = evaluate_schedule(lr, 0)
        loop = run.create_loop(batch, first_lr)
        minibatches = [
            iterate_minibatches(data, batch.select_members(part), run.members[part], steps)
            for part in loop.workers.partitions
        ]
        feed = Feed(batch, minibatches, iterate_redraws(run.members, steps, run.options.seed))
        try:
            with create_progress_bar("fit", steps, "step", progress) as bar:
                run.train(loop, feed, steps, lr, first_lr, bar.update)
        except KeyboardInterrupt as interrupt:
            interrupt.ensemble = _create_ensemble(run, loop)  # type: ignore[attr-defined]
            raise
        finally:
            loop.workers.pool.shutdown()
        ensemble = _create_ensemble(run, loop)
    _check_convergence(run, loop)
    run.warn_if_identical()
    _warn_if_idle(run.members, torch.from_numpy(loop.history[:steps]))
    return ensemble


def cosine(peak: float, steps: int) -> Callable[[int], float]:
    """A learning rate that falls from ``peak`` to 0 along half a cosine.

    Args:
        peak: The rate at the first step.
        steps: The number of steps after which it is 0.
    """
    return partial(_compute_cosine, float(peak), steps)


def _compute_cosine(peak: float, step_count: int, step: int) -> float:
    return peak * (1 + math.cos(math.pi * min(step, step_count) / step_count)) / 2


@contextmanager
def _set_default_ensemble() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        vars(interrupt).setdefault("ensemble", None)
        raise


def _create_ensemble(run: TrainingRun, loop: Loop) -> Ensemble:
    loop.close()
    record = run.create_record()
    run.copy_progress(loop, record)
    return Ensemble.from_record(record)


def _check_convergence(run: TrainingRun, loop: Loop) -> None:
    parameters = (get_trainable_parameters(network).values() for network in run.list_networks())
    is_finite = torch.stack(
        [torch.cat([p.detach().flatten() for p in own]).isfinite().all() for own in parameters]
    )
    loop.check_health(is_finite, "its weights are not finite")
    if is_allow_listed(run.error):  # A user's error may change its scale during training.
        losses = torch.from_numpy(loop.history[: loop.step_count, :-1].sum(1))
        final = losses[-max(len(losses) // 10, 1) :].amin(0)
        loop.check_health(final < 100 * (losses[0].abs() + 1), "its loss grew over a hundredfold")


def _warn_if_idle(members: Sequence[Member], history: Tensor) -> None:
    for index, penalty in enumerate(members[0].penalties):
        tensors = [member.penalties[index].tensors for member in members]
        if penalty.diagnose and (advice := penalty.diagnose(tensors, history[:, 1 + index].T)):
            warnings.warn(advice, IdleWarning, stacklevel=3)
