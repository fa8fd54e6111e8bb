"""Neural networks that agree on the data and disagree elsewhere."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from repulsive.agents.counted import CountedWorld
from repulsive.agents.learners import Learner, Optimistic, Sampled
from repulsive.agents.learnt import LearntWorld
from repulsive.agents.planner import Agent
from repulsive.agents.protocol import AgentProtocol, Step, Task
from repulsive.agents.psrl import PSRL
from repulsive.agents.qlearning import QLearning
from repulsive.agents.rollouts import Episode, Rollouts, explore
from repulsive.agents.saving import load_agent
from repulsive.agents.states import GridStates, ListedStates, NumberedStates
from repulsive.engine.loop import DivergedError
from repulsive.engine.member import Member, Penalty
from repulsive.ensemble import Ensemble
from repulsive.envs import bimodal_reward
from repulsive.losses import similarity_loss, squared_error
from repulsive.metadata import History, TrainingPath
from repulsive.methods import Anchored, Bootstrap, IdleWarning, RandomizedPrior, Repulsive
from repulsive.models import FixedDropout, mlp
from repulsive.sampling import FromPool, InBox, LogUniform, NearData, Uniform
from repulsive.trainer import Trainer
from repulsive.training import cosine, fit

if TYPE_CHECKING:
    from repulsive.estimators.classifier import RepulsiveClassifier
    from repulsive.estimators.regressor import RepulsiveRegressor

__all__ = [
    "PSRL", "Agent", "AgentProtocol", "Anchored", "Bootstrap", "CountedWorld", "DivergedError",
    "Ensemble", "Episode", "FixedDropout", "FromPool", "GridStates", "History", "IdleWarning",
    "InBox", "Learner", "LearntWorld", "ListedStates", "LogUniform", "Member", "NearData",
    "NumberedStates", "Optimistic", "Penalty", "QLearning", "RandomizedPrior", "Repulsive",
    "RepulsiveClassifier", "RepulsiveRegressor", "Rollouts", "Sampled", "Step", "Task", "Trainer",
    "TrainingPath", "Uniform", "bimodal_reward", "cosine", "explore", "fit", "load_agent", "mlp",
    "similarity_loss", "squared_error",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # scikit-learn takes a second to import, and only the estimators need it.
    if name in ("RepulsiveClassifier", "RepulsiveRegressor"):
        module = name.removeprefix("Repulsive").lower()
        return getattr(import_module(f"repulsive.estimators.{module}"), name)
    raise AttributeError(f"module 'repulsive' has no attribute {name!r}")
