"""The classes that a file may build, by the names that files use for them and for their fields.

Saved names never change. After renaming or moving a class, edit its ``path``. After renaming a
field, add it to ``renamed``. Paths are strings, so that only the classes in a file are imported.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SavedClass:
    """How the instances of one class are saved.

    Attributes:
        path: ``module:Class``, where the class is defined inside ``repulsive``.
        arguments: The saved names of the constructor's arguments, separated by spaces. Each
            argument is also an attribute.
        state: The saved names of the attributes that are assigned afterwards, in this order.
        renamed: The current name of each field whose saved name differs.
    """

    path: str
    arguments: str = ""
    state: str = ""
    renamed: Mapping[str, str] = field(default_factory=dict)

    def resolve_class(self) -> type:
        return pkgutil.resolve_name(f"repulsive.{self.path}")

    def map_fields(self, saved_names: str) -> dict[str, str]:
        """Map each saved name in ``arguments`` or ``state`` to its current name."""
        return {name: self.renamed.get(name, name) for name in saved_names.split()}


SAVED_CLASSES = {
    # Methods
    "Anchored": SavedClass("methods:Anchored", "noise_variance prior_variance rows"),
    "Bootstrap": SavedClass("methods:Bootstrap"),
    "LogUniform": SavedClass("sampling:LogUniform", "low high"),
    "RandomizedPrior": SavedClass("methods:RandomizedPrior", "scale make"),
    "Uniform": SavedClass("sampling:Uniform", "low high"),
    # Agents
    "Agent": SavedClass(
        "agents.planner:Agent",
        "world epsilon discount horizon",
        state="task values finished longest truncations",
    ),
    "CountedWorld": SavedClass(
        "agents.counted:CountedWorld",
        "states reward reward_on_arrival recheck",
        state="tallies rechecks_left",
    ),
    "Flattener": SavedClass("agents.spaces:Flattener", "space", state="text"),
    "GridStates": SavedClass("agents.states:GridStates", "low high"),
    "Learner": SavedClass(
        "agents.learners:Learner", "make steps lr batch_size replay", state="sizes ensemble"
    ),
    "LearntWorld": SavedClass(
        "agents.learnt:LearntWorld", "states reward transition", state="steps spaces"
    ),
    "ListedStates": SavedClass("agents.states:ListedStates", "observations standardise"),
    "Memory": SavedClass("agents.memory:Memory", "capacity", state="steps units"),
    "NumberedStates": SavedClass("agents.states:NumberedStates", "count start"),
    "Optimistic": SavedClass(
        "agents.learners:Optimistic",
        "make steps lr batch_size replay bandwidth strength frequency method",
        state="sizes ensemble",
    ),
    "PSRL": SavedClass(
        "agents.psrl:PSRL",
        "states points weight bandwidth n_points epsilon discount steps lr action_codes "
        "count_repeats",
        state="task data episode values sizes networks",
    ),
    "QLearning": SavedClass(
        "agents.qlearning:QLearning",
        "network discount repulsion curious epsilon lr capacity replay",
        state="task flattened memories steps seeking values novelty",
    ),
    "Sampled": SavedClass(
        "agents.learners:Sampled",
        "make steps lr batch_size replay method rescale",
        state="sizes ensemble",
    ),
    "Tally": SavedClass("agents.tally:Tally", state="moments least most"),
    "Task": SavedClass(
        "agents.protocol:Task", "observations actions rngs seed episodes steps max_steps"
    ),
    "Units": SavedClass("agents.memory:Units", "centre scale mean_return return_range"),
    # Estimators
    "Category": SavedClass("estimators.columns:Category", "place labels counts effects"),
    "Classes": SavedClass(
        "estimators.classes:Classes",
        "labels label_type columns scaling committee temperature examples detector",
    ),
    "Columns": SavedClass("estimators.columns:Columns", "parts"),
    "Committee": SavedClass("estimators.committee:Committee", "ramps networks"),
    "Detector": SavedClass(
        "estimators.detector:Detector", "scaling projection signals rarities shares held_out"
    ),
    "Distance": SavedClass("estimators.novelty:Distance", "values importance usual"),
    "Doubt": SavedClass("estimators.detector:Doubt", "plain"),
    "Neighbour": SavedClass("estimators.novelty:Neighbour", "examples stretch usual"),
    "Noise": SavedClass("estimators.noise:Noise", "networks blends box shapes"),
    "Parting": SavedClass("estimators.detector:Parting", "plain repelled"),
    "Predictor": SavedClass(
        "estimators.predictor:Predictor",
        "columns warps committee noise distance neighbour repelled examples repulsion push "
        "widening",
    ),
    "Projection": SavedClass("estimators.spaces:Projection", "centre directions"),
    "Quantity": SavedClass(
        "estimators.columns:Quantity",
        "place dated centre scale reach median bulk periods gaps wild",
    ),
    "Ramps": SavedClass("estimators.committee:Ramps", "places table"),
    "Rarity": SavedClass("estimators.pooled:Rarity", "scores rarities"),
    "Remoteness": SavedClass("estimators.detector:Remoteness", "prototypes"),
    "Repelled": SavedClass("estimators.novelty:Repelled", "networks stretch usual"),
    "Scaling": SavedClass("estimators.spaces:Scaling", "factors gain"),
    "Shape": SavedClass("estimators.shape:Shape", "knots quantiles"),
    "Version1": SavedClass(
        "estimators.version_1:Version1",
        "x_units y_units typical_noise plain repelled widening push",
    ),
    "Warp": SavedClass("estimators.target:Warp", "centre scale shift top floor gain"),
}


def find_saved_name(cls: type) -> str | None:
    """Return the name under which ``cls`` is saved, or None. A subclass has no saved name."""
    path = f"{cls.__module__}:{cls.__qualname__}"
    matches = (name for name, entry in SAVED_CLASSES.items() if f"repulsive.{entry.path}" == path)
    return next(matches, None)
