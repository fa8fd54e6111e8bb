"""Converts the estimators' earlier formats to the descriptions that ``objects`` decodes."""

from typing import Any

from repulsive.serialization.container import Saved


def upgrade_estimator(saved: Saved) -> Saved:
    """Return a regressor's or a classifier's file content in the current format."""
    if "committee" in saved.description:
        return _upgrade_regressor_1(saved)
    if isinstance(predictor := saved.description["predictor"], dict):
        return saved._replace(description=saved.description | {"predictor": _add_tags(predictor)})
    return saved


def _add_tags(description: Any) -> Any:
    """Regressor 2 and classifier 1 had untagged lists, and dictionaries in place of tags."""
    match description:
        case [*items]:
            return ["list", *map(_add_tags, items)]
        case {"array": key}:
            return ["array", key]
        case {"networks": members}:
            return ["mlps", *(list(map(_add_tags, member)) for member in members)]
        case {"class": name, "fields": fields}:
            return ["object", name, {key: _add_tags(item) for key, item in fields.items()}, {}]
    return description


def _upgrade_regressor_1(saved: Saved) -> Saved:
    """Regressor 1 had settings, and tensors named as in a ``state_dict``."""
    settings, tensors = saved.description["committee"], saved.tensors
    member_count, repulsion = settings["members"], settings["repulsion"]

    def describe_mlps(name: str, activations: list[str]) -> list[Any]:
        layers = range(0, 2 * len(settings["hidden"]) + 1, 2)
        keys = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
        members = (
            [activation, *(["array", f"{name}.members.{index}.{key}"] for key in keys)]
            for index, activation in enumerate(activations)
        )
        return ["mlps", *members]

    activations = ["ReLU" if 2 * index < member_count else "SiLU" for index in range(member_count)]
    arguments = {
        "x_units": ["array", "x_units"],
        "y_units": ["array", "y_units"],
        "typical_noise": ["array", "typical_noise"],
        "plain": describe_mlps("plain", activations),
        "repelled": describe_mlps("repelled", ["ReLU"] * (member_count // 2) if repulsion else []),
        "widening": settings["widening"],
        "push": 0.1 * repulsion / settings["inputs"],
    }
    description = {
        "predictor": ["object", "Version1", arguments, {}],
        "columns": tensors["x_units"].shape[1],
    }
    return saved._replace(
        description=saved.description | description,
        tensors=tensors | {"typical_noise": tensors["noise"] * tensors["y_units"][1]},
    )
