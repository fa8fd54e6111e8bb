"""Inputs and outputs that are one tensor, or a PyTorch pytree of tensors."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

type Tree = Any


def map_tensors(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply ``function`` to corresponding tensors. Other leaves are taken from ``tree``."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    if type(tree) is dict and not others:  # Several times faster than a pytree.
        return {key: map_tensors(function, value) for key, value in tree.items()}
    from torch.utils._pytree import tree_map  # Private, so importing this module must not need it.

    return tree_map(
        lambda leaf, *rest: function(leaf, *rest) if isinstance(leaf, Tensor) else leaf,
        tree,
        *others,
    )


def list_tensors(tree: Tree) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) in (dict, list, tuple):  # Several times faster than a pytree.
        children = tree.values() if type(tree) is dict else tree
        return [tensor for child in children for tensor in list_tensors(child)]
    if tree is None or isinstance(tree, int | float):
        return []
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def stack_tensors(trees: Sequence[Tree], dim: int = 0) -> Tree:
    return map_tensors(lambda *tensors: torch.stack(tensors, dim), *trees)


def concatenate_tensors(trees: Sequence[Tree]) -> Tree:
    return map_tensors(lambda *tensors: torch.cat(tensors), *trees)


def index_tensors(tree: Tree, index: Any) -> Tree:
    return tree[index] if isinstance(tree, Tensor) else map_tensors(itemgetter(index), tree)


def split_rows(tree: Tree, row_counts: list[int]) -> list[Tree]:
    if isinstance(tree, Tensor):
        return list(tree.split(row_counts))
    indices = range(len(row_counts))
    return [map_tensors(lambda tensor, i=i: tensor.split(row_counts)[i], tree) for i in indices]


def count_rows(tree: Tree) -> int:
    return list_tensors(tree)[0].shape[0]


def flatten_rows(tensor: Tensor) -> Tensor:
    """``(rows, ...) -> (rows, columns)``."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(-1, 1)


def call_module(module: Callable[..., Tree], x: Tree, copy: bool = True) -> Tree:
    """Pass a dict as keyword arguments, and a tuple as positional ones.

    The module gets a copy by default, since it may modify its input in place.
    """
    x = map_tensors(torch.clone, x) if copy else x
    if isinstance(x, dict):
        return module(**x)
    return module(*x) if isinstance(x, tuple) else module(x)


def format_shapes(tree: Tree) -> str:
    """Each tensor's key, shape and dtype, for an error message."""
    if isinstance(tree, Tensor):
        return f"shape {tuple(tree.shape)} and dtype {tree.dtype}"
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return ", ".join(f"{key!r} of {format_shapes(tensor)}" for key, tensor in items)
