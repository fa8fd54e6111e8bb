"""Convolutions in a replay: as products if they are narrow, and else with the channels last."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from repulsive.engine.passes import (
    Call,
    aten,
    create_copy,
    create_product,
    get_address,
    get_addresses,
)
from repulsive.engine.rng import Arguments, is_random
from repulsive.engine.trees import list_tensors, map_tensors

CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_LAYOUT_INDEPENDENT = (
    *(aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward),
    *(aten.avg_pool2d, aten.avg_pool2d_backward),
    *(aten.native_batch_norm, aten.native_batch_norm_backward),
)
_MAX_NARROW_PATCH_SIZE = 100


def use_channels_last(calls: list[Call], outputs: Sequence[Tensor]) -> list[Call]:
    """Keep images in oneDNN's layout from one convolution to the next.

    A call whose result depends on the layout, like a random draw, gets its images as recorded.
    """
    # By address: an image as it was recorded, and its channels-last copy.
    conversions: dict[int, tuple[Tensor, Tensor]] = {}
    stale: set[int] = set()
    temporaries = get_addresses([c.results for c in calls if not c.operator._schema.is_mutable])
    planned = []

    def restore(tensor: Tensor) -> Tensor:
        if (address := get_address(tensor)) in stale:
            stale.remove(address)
            image, converted = conversions[address]
            planned.append(Call(aten.clone.default, {"self": converted}, [image]))
        return tensor

    def is_converted(tensor: Tensor) -> bool:
        image = conversions.get(get_address(tensor), [None])[0]
        return image is not None and _is_image(tensor) and image.shape == tensor.shape

    def convert(tensor: Tensor, fill: bool = True) -> Tensor:
        if not _is_image(tensor):
            return restore(tensor)
        if not is_converted(tensor):
            converted = torch.empty_like(restore(tensor), memory_format=torch.channels_last)
            conversions[get_address(tensor)] = tensor, converted
            planned.extend([Call(aten.clone.default, {"self": tensor}, [converted])] * fill)
        return conversions[get_address(tensor)][1]

    for call in calls:
        operator, arguments, results = call
        written = list_tensors(results)
        ignores_layout = (
            torch.Tag.pointwise in operator.tags or operator.overloadpacket in _LAYOUT_INDEPENDENT
        )
        is_successor = (
            ignores_layout
            and not is_random(operator)
            and any(map(is_converted, list_tensors(arguments)))
        )
        is_convolution = operator in CONVOLUTIONS and not is_narrow(arguments)
        in_place = operator._schema.is_mutable
        if is_convolution or (
            is_successor and (not in_place or _are_temporary_images(written, temporaries))
        ):
            arguments = map_tensors(convert, arguments)
            planned.append(
                Call(operator, arguments, map_tensors(lambda t: convert(t, False), results))
            )
            stale.update(get_addresses([t for t in written if _is_image(t)]))
        else:
            planned.append(Call(operator, map_tensors(restore, arguments), results))
            for address in get_addresses(arguments) if in_place else ():
                conversions.pop(address, None)
    map_tensors(restore, list(outputs))
    return planned


def _is_image(tensor: Tensor) -> bool:
    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor.ndim == 4 and tensor.is_contiguous() and is_whole


def _are_temporary_images(tensors: list[Tensor], temporaries: set[int]) -> bool:
    """Whether they are images that last no longer than the step."""
    return bool(tensors) and all(_is_image(t) and get_address(t) in temporaries for t in tensors)


def is_narrow(arguments: Arguments) -> bool:
    weight = arguments["weight"]
    is_simple = (
        arguments["stride"] == arguments["dilation"] == [1, 1] and not arguments["transposed"]
    )
    biased = arguments.get("bias") is not None or arguments.get("output_mask", [False])[-1]
    is_simple &= len(arguments["padding"]) == 2 and not biased  # vmap adds a trained bias apart.
    is_simple &= arguments["groups"] > 1
    return is_simple and weight[0].numel() <= _MAX_NARROW_PATCH_SIZE and weight.is_contiguous()


def rewrite_as_products(call: Call) -> Iterator[Call]:
    """A convolution with few channels a group, or its gradients, as batched matrix products."""
    _, arguments, results = call
    groups, weight, (top, left) = arguments["groups"], arguments["weight"], arguments["padding"]
    rows, channels, height, width = arguments["input"].shape
    # With the rows last, every copy below moves long runs of neighbouring numbers.
    padded = weight.new_zeros(channels, height + 2 * top, width + 2 * left, rows)
    inside = (slice(None), slice(top, top + height), slice(left, left + width))
    windows = padded.unfold(1, weight.shape[2], 1).unfold(2, weight.shape[3], 1)
    windows = windows.permute(0, 4, 5, 1, 2, 3)
    patches, maps = (
        weight.new_empty(windows.shape),
        weight.new_empty(len(weight), *windows.shape[3:]),
    )
    filters = weight.view(groups, len(weight) // groups, -1)
    flat_patches, flat_maps = (t.view(groups, -1, maps[0].numel()) for t in (patches, maps))

    yield create_copy(padded[inside], arguments["input"].movedim(0, -1))
    yield create_copy(patches, windows)
    if "grad_output" not in arguments:
        yield create_product(flat_maps, filters, flat_patches)
        yield create_copy(results[0], maps.movedim(-1, 0))
        return
    input_gradient, weight_gradient, _ = results
    yield create_copy(maps, arguments["grad_output"].movedim(0, -1))
    if arguments["output_mask"][1]:
        flat = torch.empty_like(filters)
        yield create_product(flat, flat_maps, flat_patches.mT)
        yield create_copy(weight_gradient, flat.view(weight.shape))
    if arguments["output_mask"][0]:
        total = torch.empty_like(padded)
        yield create_product(flat_patches, filters.mT, flat_maps)
        yield Call(aten.zero_.default, {"self": total}, [])
        for i, j in itertools.product(*map(range, weight.shape[2:])):
            shifted = total[:, i : i + maps.shape[1], j : j + maps.shape[2]]
            yield Call(aten.add_.Tensor, {"self": shifted, "other": patches[:, i, j]}, [])
        yield create_copy(input_gradient, total[inside].movedim(-1, 0))
