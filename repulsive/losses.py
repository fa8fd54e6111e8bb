"""The two terms of the paper's Equation 1, as training runs them."""

import torch
from torch import Tensor


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Squared error of each row, averaged over outputs: ``(rows, outputs) -> (rows,)``.

    Args:
        outputs: The network's values.
        targets: What they should be.
    """
    difference = outputs - targets
    return (difference * difference).mean(-1)


def similarity_loss(
    outputs: Tensor, reference_outputs: Tensor, bandwidth: float | Tensor, *, check: bool = True
) -> Tensor:
    """Mean Gaussian kernel between two functions' values at the same points.

    Add ``weight * similarity_loss(...)`` to any loss to repel a network from a
    reference. No gradient flows into the reference.

    Args:
        outputs: The values of the function in training, ``(..., points, outputs)``.
        reference_outputs: The reference's values. Leading axes broadcast.
        bandwidth: How far apart two values must be to count as different (the paper's sigma), in
            the units of the outputs: a positive number, or a tensor of shape ``(...)``.
        check: Refuse a bandwidth that is not positive. Under ``vmap``, pass False.

    Returns:
        A tensor of shape ``(...)``: 1 where the functions agree, near 0 where they are far apart.
    """
    if outputs.ndim < 2 or outputs.shape[-2:] != reference_outputs.shape[-2:]:
        raise ValueError(
            "outputs and reference_outputs must both end in the same (points, outputs) axes; "
            f"got {tuple(outputs.shape)} and {tuple(reference_outputs.shape)}"
        )
    dtype = torch.promote_types(outputs.dtype, torch.float32)  # Sigma squared can be tiny.
    sigma = torch.as_tensor(bandwidth, dtype=dtype, device=outputs.device)
    if check and not ((sigma > 0) & sigma.isfinite()).all():
        raise ValueError(f"bandwidth must be positive and finite; got {bandwidth}")
    difference = outputs.to(dtype) - reference_outputs.detach()
    exponent = (difference * difference).sum(-1) * (-0.5 / sigma**2).unsqueeze(-1)
    # exp is many times slower once it underflows, and below e^-60 nothing can be learnt.
    return exponent.clamp(min=-60).exp().mean(-1)
