"""A ``Trainer``'s state as tensors and plain values."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from repulsive.engine.initialization import is_lazy, unshare_unfrozen_parameters
from repulsive.engine.loop import Loop
from repulsive.engine.selection import ExecutionPlan
from repulsive.engine.trees import map_tensors
from repulsive.ensemble import Ensemble
from repulsive.metadata import History, TrainingMetadata, TrainingPath
from repulsive.run import TrainingRun

_FORMAT_VERSION = 1


def get_run_state(run: TrainingRun, loop: Loop | None) -> dict[str, Any]:
    """Tensors that the members share are copied once."""
    copies: dict[int, Tensor] = {}

    def copy_state(module: nn.Module) -> dict[str, Any]:
        state = {} if is_lazy(module) else dict(module.state_dict(keep_vars=True))
        return map_tensors(
            lambda t: (
                copies[id(t)] if id(t) in copies else copies.setdefault(id(t), t.detach().clone())
            ),
            state,
        )

    return {
        "version": _FORMAT_VERSION,
        "step_count": loop.step_count if loop else 0,
        "step_seed": run.options.seed,
        "metadata": run.metadata.to_dict(),
        "networks": [
            {
                "state": copy_state(network),
                "requires_grad": [p.requires_grad for p in network.parameters()],
            }
            for network in run.list_networks()
        ],
        "members": [
            {
                "rng": member.rng.bit_generator.state,
                "generator": member.generator.get_state(),
                "error": copy_state(member.error) if isinstance(member.error, nn.Module) else None,
                "penalties": [
                    map_tensors(torch.clone, penalty.tensors) for penalty in member.penalties
                ],
                "penalized_names": sorted(member.penalized_names),
            }
            for member in run.members
        ],
        "draws": run.collect_draws(),
        "loop": loop and loop.state_dict(),
    }


def load_networks(run: TrainingRun, state: dict[str, Any], ensemble: Ensemble) -> None:
    """Load what a prediction needs. The rest waits for the next batch: see load_run_state."""
    if state.get("version") != _FORMAT_VERSION:
        raise ValueError(
            f"state must be a Trainer's state_dict of version {_FORMAT_VERSION}; "
            f"got version {state.get('version')}"
        )
    if len(state["networks"]) != len(run.members):
        raise ValueError(f"the state has {len(state['networks'])} members, not {len(run.members)}")
    pairs = list(zip(run.list_networks(), state["networks"], strict=True))
    pairs = [(network, saved) for network, saved in pairs if saved["state"]]  # Lazy ones have none.
    for network, saved in pairs:
        _check_shapes(network, saved["state"])
    for network, saved in pairs:
        for parameter, flag in zip(network.parameters(), saved["requires_grad"], strict=True):
            parameter.requires_grad = flag
    unshare_unfrozen_parameters(run.list_networks(), run.shared_parameters)
    for parameter in run.shared_parameters:  # Their memory is the user's.
        parameter.data = parameter.data.clone()
    for network, saved in pairs:
        network.load_state_dict(saved["state"])
    run.metadata = TrainingMetadata.from_dict(state["metadata"])
    run.options = run.options._replace(seed=state["step_seed"])
    terms = state["loop"]["history"] if state["loop"] else torch.empty(0, 2, len(run.members))
    ensemble.history, ensemble.draws = History(terms[:, 0].T, terms[:, -1].T), state["draws"]
    if state["loop"]:
        plan = ExecutionPlan(**state["loop"]["plan"])
        ensemble.training_path = TrainingPath(plan.name, plan.reason)
    ensemble.metadata = replace(run.metadata, step_count=run.metadata.step_count + len(terms))


def load_run_state(run: TrainingRun, state: dict[str, Any]) -> dict[str, Any] | None:
    """Overwrite what the methods have just drawn. Returns the state of the loop."""
    for member, saved in zip(run.members, state["members"], strict=True):
        if [p.tensors.keys() for p in member.penalties] != [
            own.keys() for own in saved["penalties"]
        ]:
            raise ValueError("the state comes from a trainer with other methods than this one")
        for penalty, tensors in zip(member.penalties, saved["penalties"], strict=True):
            penalty.tensors = map_tensors(
                partial(Tensor.to, device=member.weights.device, copy=True), tensors
            )
        member.rng.bit_generator.state = saved["rng"]
        member.generator.set_state(saved["generator"].cpu())
        member.penalized_names = set(saved["penalized_names"])
        if isinstance(member.error, nn.Module):
            member.error.load_state_dict(saved["error"])
    return copy.deepcopy(state["loop"])


def _check_shapes(network: nn.Module, saved: dict[str, Any]) -> None:
    state = network.state_dict()
    if names := sorted(state.keys() ^ saved.keys()):
        raise ValueError(f"the state is of another network: only one of the two has {names}")
    for name, tensor in state.items() if not is_lazy(network) else ():
        if isinstance(tensor, Tensor) and tensor.shape != saved[name].shape:
            raise ValueError(
                f"the state is of another network: {name!r} has shape {tuple(saved[name].shape)}, "
                f"not {tuple(tensor.shape)}"
            )
