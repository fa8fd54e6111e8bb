"""``Trainer``: the loop of ``fit``, one batch at a time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from repulsive.checkpoint import get_run_state, load_networks, load_run_state
from repulsive.engine.batches import (
    Batch,
    Dataset,
    create_batch,
    create_uniform_batch,
    iterate_redraws,
)
from repulsive.engine.initialization import Method, apply_methods, is_lazy
from repulsive.engine.loop import Feed, Loop
from repulsive.engine.member import ErrorFunction, Member, TrainingModes
from repulsive.engine.optimizers import OptimizerConfig
from repulsive.engine.prediction import StackedPredictor
from repulsive.engine.trees import index_tensors
from repulsive.ensemble import Ensemble
from repulsive.losses import squared_error
from repulsive.methods import RandomizedPrior
from repulsive.run import Schedule, TrainingRun, evaluate_schedule
from repulsive.validation import check_count, check_positive


class Trainer:
    """The loop of :func:`fit`, a step at a time, for batches that you bring.

    :class:`NearData` draws its points near the first batch, or, with ``redraw=True``, near each
    batch. :class:`Anchored` needs its ``rows``. :class:`Bootstrap` cannot resample rows that it
    never sees together: give :meth:`step` each member's weights instead.

    Args:
        make: Returns a new module at each call. Or an ensemble, to train copies of it further.
        method: What makes the members differ, or a list of such. None gives a plain ensemble.
        members: The number of networks. By default 20, or as many as the ensemble has.
        seed: Determines everything that is random, except your batches.
        lr: The learning rate, or a function from the step's index to it.
        weight_decay: Passed to the optimiser.
        error: ``(outputs, targets) -> error of each row``, as in :func:`fit`.
        optimizer: Makes an optimiser from one member's parameters. Default: Adam.
        backbone: A frozen module whose features the networks take, as in :func:`fit`.
        dtype: The floating type to train in. By default, the module's.
        device: Where to train. By default, where the module is.
        replay: Whether steps may skip your Python, as in :func:`fit`.
        vectorize: False trains each member on its own module, as a plain loop does.

    Attributes:
        ensemble: The members as they are now, in eval mode. What you change in them between
            steps, as with ``load_state_dict``, counts from the next step on, except that a step
            runs each layer in the mode that ``make`` gave it. For a snapshot, use
            ``copy.deepcopy`` or :meth:`Ensemble.save`.
        lr: The learning rate or its schedule. You may set it between steps.
        steps: The number of steps so far. After an interrupt, every member has taken that many.
    """

    def __init__(
        self,
        make: Callable[[], nn.Module] | Ensemble,
        method: Method | Sequence[Method] | None = None,
        *,
        members: int | None = None,
        seed: int = 0,
        lr: Schedule = None,
        weight_decay: float | None = None,
        error: ErrorFunction = squared_error,
        optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        backbone: nn.Module | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        replay: bool | None = None,
        vectorize: bool = True,
    ) -> None:
        check_positive("lr", 1 if lr is None or callable(lr) else lr)
        self.lr, self.steps = lr, 0
        with torch.inference_mode(False):
            self._run = run = TrainingRun(
                make, method, members=members, seed=seed, error=error, backbone=backbone,
                optimizer=OptimizerConfig(optimizer, weight_decay), dtype=dtype, device=device,
                replay=replay, vectorize=vectorize, is_streaming=True,
            )  # fmt: skip
            # Methods that need no rows go first, so that the ensemble is complete before any step.
            has_lazy_layers = is_lazy(run.members[0].network)
            self._deferred = [
                m for m in run.methods if has_lazy_layers or getattr(m, "needs_rows", True)
            ]
            apply_methods(
                run.members, [m for m in run.methods if not any(m is d for d in self._deferred)]
            )
        self._modes = TrainingModes(run.list_networks())
        self.ensemble = Ensemble.from_record(run.create_record())
        self._loop: Loop | None = None
        self._saved: dict[str, Any] | None = None  # A loaded state that awaits the next batch.

    def step(self, x: Any, y: Any, *, weights: Any = None, per_member: bool = False) -> Tensor:
        """Take one optimiser step with every member. Batches may change in size.

        Args:
            x: This batch's inputs, as in :func:`fit`.
            y: Its targets.
            weights: Its rows' weights, ``(rows,)`` or ``(members, rows)``. A member whose weights
                are all 0 skips the step, and has a loss of 0.
            per_member: Whether ``x`` and ``y`` are ``(members, rows, ...)``, a batch for each.

        Returns:
            Each member's loss before the step, ``(members,)``.

        Raises:
            ValueError: For a bad batch, which leaves the trainer as it was.
            DivergedError: If a loss is not finite. Go back to an earlier :meth:`state_dict`.
        """
        is_first = not self.steps
        with torch.inference_mode(False):
            loop = self._train(self._convert_data(x, y, weights, per_member))
        if is_first:
            self._run.warn_if_identical()
        return torch.from_numpy(loop.history[self.steps - 1, :-1].sum(0)).to(loop.device)

    def epoch(self, x: Any, y: Any, batch_size: int) -> None:
        """Call :meth:`step` on each batch of every member's rows, in order, but faster.

        Args:
            x: The inputs, ``(members, rows, ...)``.
            y: Their targets.
            batch_size: Rows in each step.
        """
        check_count("batch_size", batch_size)
        with torch.inference_mode(False):
            data, start = self._convert_data(x, y, None, per_member=True), 0
            while start < data.row_count:
                is_single = not self._loop or self._has_redraws()
                step_count = 1 if is_single else max(1, (data.row_count - start) // batch_size)
                rows = slice(None), slice(start, start := start + step_count * batch_size)
                self._train(
                    Dataset(index_tensors(data.x, rows), index_tensors(data.y, rows), None, True),
                    step_count,
                )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the members, their optimisers, the step count and the random streams.

        It holds only tensors and plain values, so ``torch.load(weights_only=True)`` reads it. It
        leaves out the backbone and ``lr``.
        """
        state = get_run_state(self._run, self._loop)
        return (
            copy.deepcopy(self._saved) | {"networks": state["networks"]} if self._saved else state
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume exactly where another trainer was. This one must have the same arguments.

        Args:
            state: The result of :meth:`state_dict`.

        Raises:
            ValueError: If the state is of other networks, or of another number of them.
        """
        priors = [method for method in self._deferred if isinstance(method, RandomizedPrior)]
        if priors and state.get("step_count"):  # Lazy layers deferred them, but the state has them.
            apply_methods(self._run.members, priors)
            self._deferred = [method for method in self._deferred if method not in priors]
            self._adopt_networks()
        load_networks(self._run, state, self.ensemble)
        if self._loop:
            self._loop.close()
        self._loop, self._saved, self.steps = None, copy.deepcopy(state), state["step_count"]

    def _convert_data(self, x: Any, y: Any, weights: Any, per_member: bool) -> Dataset:
        if list(self.ensemble.members) != self._run.list_networks():
            raise ValueError("a member was replaced: use its load_state_dict, or a new Trainer")
        return self._run.convert_data(x, y, weights, per_member)

    def _create_batch(self, data: Dataset) -> Batch:
        if data.weights is None:
            return create_uniform_batch(data, len(self._run.members), self._run.members[0].weights)
        return create_batch(data, self._run.converter.list_weights(data))

    def _has_redraws(self) -> bool:
        return any(penalty.redraw for penalty in self._run.members[0].penalties)

    def _train(self, data: Dataset, step_count: int = 1) -> Loop:
        """Take a step on each of ``step_count`` equal parts of the rows."""
        first_lr = evaluate_schedule(self.lr, self.steps)
        first_step, draws = self.steps, not self._loop or self._has_redraws()
        restore = _create_rng_checkpoint(self._run.members if draws else [])
        try:
            self._modes.set_training(True)
            if self._loop:
                self._take_steps(self._loop, data, step_count, first_lr)
            else:
                self._take_first_step(data, first_lr)
            self._update_ensemble()
        except BaseException:
            if not self._loop:  # A rejected batch does not define the inputs.
                self._run.metadata = replace(
                    self.ensemble.metadata, step_count=self._run.metadata.step_count
                )
            self._update_ensemble()
            if self.steps == first_step:
                restore()
            raise
        assert self._loop
        return self._loop

    def _take_steps(
        self, loop: Loop, data: Dataset, step_count: int, first_lr: float | None
    ) -> None:
        run, redraws = self._run, None
        if self._has_redraws():
            run.assign_rows(data)
            redraws = iterate_redraws(run.members, 1, hash((run.options.seed, self.steps)))
        batches = self._create_batch(data).split_rows(step_count)
        feeds = [_select_members(batches, partition) for partition in loop.workers.partitions]
        run.train(loop, Feed(batches[0], feeds, redraws), step_count, self.lr, first_lr)

    def _take_first_step(self, data: Dataset, first_lr: float | None) -> None:
        """If it fails, as on a batch of the wrong shape, the next call starts again."""
        run, loop = self._run, None
        before = [(member.network, list(member.penalties)) for member in run.members]
        try:
            loaded = get_run_state(run, None) if self._saved and self.steps else None
            self._apply_deferred_methods(data)
            if loaded:  # A method may have initialised the weights again.
                for network, own in zip(run.list_networks(), loaded["networks"], strict=True):
                    network.load_state_dict(own["state"])
            if self._modes.overriding and not run.options.plain_reason:
                run.options = run.options._replace(plain_reason="a layer overrides train()")
            saved = load_run_state(run, self._saved) if self._saved and self.steps else None
            loop = run.create_loop(self._create_batch(data), first_lr, saved)
            self._take_steps(loop, data, 1, first_lr)
        finally:
            if loop and loop.step_count > self.steps:
                self._loop, self._saved, self._deferred = loop, None, []
                self._adopt_networks()
                self.ensemble.draws = run.collect_draws()
                if loop.stack:
                    self.ensemble.predictor = StackedPredictor(self.ensemble.members, loop.stack)
            else:
                if loop:
                    loop.close()
                for member, (network, penalties) in zip(run.members, before, strict=True):
                    member.network, member.penalties = network, penalties
                    member.cache.clear()

    def _adopt_networks(self) -> None:
        """A method may have wrapped them."""
        networks = self._run.list_networks()
        self._modes.set_training(True)
        self._modes = TrainingModes(networks)
        for index, network in enumerate(networks):
            self.ensemble.members[index] = network
        self._modes.set_training(False)

    def _apply_deferred_methods(self, data: Dataset) -> None:
        run = self._run
        run.assign_rows(data)
        weights = [member.weights.clone() for member in run.members]
        run.apply_methods(self._deferred)
        if not all(map(torch.equal, weights, (member.weights for member in run.members))):
            raise ValueError(
                "a method that weights the rows, as Bootstrap does, needs all of them at once. Use "
                "fit; or draw each member's weight of each row once, as with "
                "torch.poisson(torch.ones(members, rows)), and pass a batch's columns to step"
            )

    def _update_ensemble(self) -> None:
        """It is idempotent, so that it can be repeated after an interrupt."""
        self._modes.set_training(False)
        vars(self.ensemble)["training"] = False
        if self._loop:
            self.steps = self._loop.step_count
            self._run.copy_progress(self._loop, self.ensemble)
            if not self._loop.stack:
                vars(self.ensemble)["predictor"] = None


def _create_rng_checkpoint(members: Sequence[Member]) -> Callable[[], None]:
    """Returns a function that restores the generators from which methods draw."""
    states = [(m, m.rng.bit_generator.state, m.generator.get_state()) for m in members]

    def restore() -> None:
        for member, numpy_state, torch_state in states:
            member.rng.bit_generator.state = numpy_state
            member.generator.set_state(torch_state)

    return restore


def _select_members(batches: list[Batch], members: slice) -> Iterator[Batch]:
    return (batch.select_members(members) for batch in batches)
