"""An exact Gaussian process, quick enough to fit a length scale for each column on 2,000 rows."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor


def matern(a: Tensor, b: Tensor, logs: Tensor) -> Tensor:
    """Matérn 5/2. ``logs`` holds the log of the noise, of the variance, and of each length."""
    r = 5**0.5 * torch.cdist(a / logs[2:].exp(), b / logs[2:].exp())
    return logs[1].exp() * (1 + r + r * r / 3) * (-r).exp()


def gp_predict(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation, noise included, at the likeliest hyperparameters."""
    x_, y_, new_ = (torch.as_tensor(array, dtype=torch.float64) for array in (x, y, new))

    def covariance(logs: Tensor) -> Tensor:
        return matern(x_, x_, logs) + logs[0].exp() * torch.eye(len(x_))

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = torch.tensor(values, requires_grad=True)
        matrix = covariance(logs)
        factor = torch.linalg.cholesky(matrix.detach())
        inverse = torch.cholesky_inverse(factor)
        alpha = inverse @ y_
        (gradient,) = torch.autograd.grad(matrix, logs, (inverse - alpha.outer(alpha)) / 2)
        return float(y_ @ alpha / 2 + factor.diagonal().log().sum()), gradient.numpy()

    start = np.log([0.1, 1] + [x.shape[1] ** 0.5] * x.shape[1])
    bounds = [(-11, 1)] + [(-5, 7)] * (len(start) - 1)
    best = minimize(cost, start, jac=True, bounds=bounds, options={"maxiter": 50, "ftol": 1e-5})
    logs = torch.tensor(best.x)
    cross = matern(x_, new_, logs)
    solved = torch.cholesky_solve(cross, torch.linalg.cholesky(covariance(logs)))
    variance = logs[:2].exp().sum() - (cross * solved).sum(0)
    return (y_ @ solved).numpy(), variance.sqrt().numpy()
