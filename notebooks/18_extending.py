# %% [markdown]
# # Extending the library
#
# Write the code for one member, in plain PyTorch, and `fit` vectorises it over all of them. This
# page adds a method, a kernel, a sampler and a loss. Its data have a gap, and noise that grows to
# the right.

# %%
import torch
from torch import nn

from repulsive import fit, mlp

generator = torch.Generator().manual_seed(0)
x = torch.cat([torch.linspace(-1, -0.3, 64), torch.linspace(0.3, 1, 64)])[:, None]
noise_std = 0.02 + 0.1 * (x + 1)
y = torch.sin(3 * x) + noise_std * torch.randn(x.shape, generator=generator)
grid = torch.linspace(-2, 2, 200)[:, None]


def make():
    return mlp(1, 1, hidden=[32, 32])


settings = {"members": 8, "steps": 300, "lr": 0.01}
plain = fit(make, x, y, **settings)

# %% [markdown]
# ## Writing a method
#
# A method is an object whose `apply` is called once for each [`Member`](../book/api.md), before
# training. It may change the member's `network`, its rows' `weights`, or its `penalties`. Draw
# random numbers from `member.rng`, so that the seed determines them. The Bayesian bootstrap is:


# %%
class BayesianBootstrap:
    def apply(self, member):
        draws = member.rng.exponential(size=len(member.weights))
        member.weights = member.weights * torch.as_tensor(draws).to(member.weights)


bootstrapped = fit(make, x, y, BayesianBootstrap(), seed=1, **settings)

# %% [markdown]
# A `Penalty` adds a term to the loss. Its formula gets the penalty's `tensors`, the network's
# outputs, and its trainable parameters by name. The outputs are those at `tensors["points"]` if
# there is such an entry, and those at the batch otherwise. This one pulls each member towards its
# own random constant.

# %%
from repulsive import Penalty


def compute_attraction(tensors, outputs, parameters):
    return 0.003 * (outputs - tensors["constant"]).square().mean()


class RandomConstant:
    def __init__(self, points):
        self.points = points

    def apply(self, member):
        tensors = {"points": self.points, "constant": torch.tensor(member.rng.normal(0, 2))}
        member.penalties.append(Penalty(compute_attraction, tensors, draws=["constant"]))


attracted = fit(make, x, y, RandomConstant(grid[::10]), seed=2, **settings)
attracted.draws["constant"].shape

# %% [markdown]
# Give every member the same formula, and put whatever differs between members in `tensors`. Members
# that each hold a closure of their own cannot be batched.
#
# ## A kernel and a sampler
#
# `Repulsive` takes any `kernel` that returns a similarity for each point. The Cauchy kernel has
# heavier tails than the default Gaussian, so it still repels many bandwidths away. In place of
# `NearData`, `InBox` or `FromPool`, pass any function from a count to that many inputs. The seed
# determines what it draws from PyTorch's global generator.

# %%
from repulsive import Repulsive


def compute_cauchy_kernel(outputs, reference_outputs, bandwidth):
    return 1 / (1 + (outputs - reference_outputs).square().sum(-1) / bandwidth**2)


def sample_points(count):
    return 1.5 * torch.randn(count, 1)


method = Repulsive(plain, sample_points, weight=0.02, bandwidth=0.3, kernel=compute_cauchy_kernel)
repelled = fit(make, x, y, method, seed=3, **settings)

# %% [markdown]
# ## Repulsion from a moving mean
#
# A formula may update its `tensors` in place, so a penalty can have state. Here each member is
# repelled from an exponential moving average of its own outputs, and needs no trained reference.
#
# - The Gaussian kernel has zero gradient at zero distance. So the average starts about a bandwidth
#   away from the member's outputs, in a random direction.
# - Update in place. An assignment to `tensors["mean"]` raises an error.
# - Compute the loss from a clone, and update with detached outputs. Then the update neither
#   changes a tensor that autograd has saved nor joins the graph.
# - The average follows the member. Far from the data, the outputs therefore drift for as long as
#   training lasts, so the spread depends on `weight` and `steps` as well as on `bandwidth`.

# %%
from repulsive import similarity_loss


def compute_self_repulsion(tensors, outputs, parameters):
    mean, decay = tensors["mean"], tensors["decay"]
    similarity = similarity_loss(outputs, mean.clone(), tensors["bandwidth"], check=False)
    mean.mul_(decay).add_((1 - decay) * outputs.detach())
    return tensors["weight"] * similarity


class SelfRepulsive:
    def __init__(self, points, weight=0.003, bandwidth=0.3, decay=0.99):
        self.points = points
        self.scalars = {"weight": weight, "bandwidth": bandwidth, "decay": decay}

    def apply(self, member):
        outputs = member.network(self.points).detach()
        offsets = member.rng.normal(0, self.scalars["bandwidth"], tuple(outputs.shape))
        tensors = {name: torch.tensor(value) for name, value in self.scalars.items()}
        tensors |= {"points": self.points, "mean": outputs + torch.tensor(offsets).to(outputs)}
        member.penalties.append(Penalty(compute_self_repulsion, tensors))


self_repelled = fit(make, x, y, SelfRepulsive(grid[::10]), seed=4, **settings)

# %% tags=["remove-input"]
from support import style  # noqa: F401  This sets the look of the figures.

# %% tags=["nbval-ignore-output"]
import matplotlib.pyplot as plt

ensembles = {
    "Bayesian bootstrap": (bootstrapped, "C3"),
    "random constant": (attracted, "C2"),
    "Cauchy kernel": (repelled, "C1"),
    "moving mean": (self_repelled, "C1"),
}
_, axes = plt.subplots(2, 2, figsize=(6.4, 4.8), sharex=True, sharey=True)
for ax, (name, (ensemble, color)) in zip(axes.flat, ensembles.items(), strict=True):
    ax.plot(grid, ensemble(grid)[..., 0].T, color=color, linewidth=1)
    ax.plot(x, y, "k.", markersize=2)
    ax.set(title=name, ylim=(-4, 4))
plt.show()

# %% tags=["remove-input", "nbval-ignore-output"]
from support.page import caption, listed, say

caption(
    "extensions",
    "The members of four ensembles. They agree on the data, and differ outside its range.",
    "Four panels of curves that agree on two clusters of points and spread out on both sides.",
)
is_outside = grid[:, 0].abs() > 1
spreads = {name: e(grid[is_outside]).std(0).mean().item() for name, (e, _) in ensembles.items()}
plain_spread = plain(grid[is_outside]).std(0).mean().item()
say(f"""
    Outside the data's range, the members' mean standard deviation is
    {listed(f"{spread:.2f} ({name})" for name, spread in spreads.items())}, against
    {plain_spread:.2f} for the plain ensemble. That is one seed, with untuned settings.
""")

# %% [markdown]
# ## A mean and a variance
#
# A network may return a tuple or a mapping. It reaches `error` unchanged, and each of its tensors
# comes back from the ensemble with a leading member axis. `transform` selects what to repel: here
# the mean alone, which leaves the variance to estimate the noise.

# %% tags=["nbval-ignore-output"]
from repulsive import InBox


class MeanVariance(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(1, 2, hidden=[32, 32])

    def forward(self, x):
        mean, raw_variance = self.body(x).chunk(2, dim=-1)
        return mean, nn.functional.softplus(raw_variance) + 1e-4


def compute_nll(outputs, targets):
    mean, variance = outputs
    return nn.functional.gaussian_nll_loss(mean, targets, variance, reduction="none")


def select_mean(outputs):
    return outputs[0]


reference = fit(MeanVariance, x, y, error=compute_nll, **settings)
method = Repulsive(reference, InBox(-2, 2), weight=1, bandwidth=0.3, transform=select_mean)
gaussian = fit(MeanVariance, x, y, method, error=compute_nll, seed=5, replay=True, **settings)

means, variances = gaussian(grid)  # Each is (members, rows, 1).
plt.plot(grid, means.std(0), "C1", label="spread of the means")
plt.plot(grid, variances.mean(0).sqrt(), "C0", label="predicted noise")
plt.plot(x, noise_std, "k.", markersize=2, label="true noise")
plt.gca().set(xlabel="x", ylabel="standard deviation", ylim=(0, 1))
plt.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
plt.show()

# %% tags=["remove-input", "nbval-ignore-output"]
caption(
    "mean-variance",
    "The predicted noise (aleatoric uncertainty) is near the true noise on the data. The spread of "
    "the means (epistemic uncertainty) rises away from it.",
    "The predicted noise rises with the true noise. The means' spread is low only on the data.",
)

# %% [markdown]
# ## Keeping the fast paths
#
# By default, your own Python runs at every step, once for all members: the batched path.
# `replay=True` declares that it is pure, so that a recorded step can be replayed without Python.
# Every recipe here is pure: it runs the same operations at every step, and changes nothing but its
# `tensors`. A Python counter, or a branch on a tensor's value, is not.

# %%
reference.training_path.name, gaussian.training_path.name

# %% [markdown]
# If a fit takes the plain path, `training_path.reason` says why. To test an extension, compare it
# with `vectorize=False` in float64.

# %% tags=["hide-input"]
from support.page import checks

predicted_std = gaussian(x)[1].mean(0).sqrt()
with checks():
    for ensemble, _ in ensembles.values():
        assert ensemble.training_path.name != "plain"
        assert (ensemble(x) - torch.sin(3 * x)).square().mean() < 0.02
    assert min(spreads["Cauchy kernel"], spreads["moving mean"]) > 1.5 * plain_spread
    assert (predicted_std / noise_std).log().abs().mean() < 0.35
    assert means.std(0)[is_outside].mean() > 3 * gaussian(x)[0].std(0).mean()
    assert (reference.training_path.name, gaussian.training_path.name) == ("batched", "replayed")

# %% [markdown]
# ## Something to try
#
# Pass a list of methods, such as `[BayesianBootstrap(), SelfRepulsive(grid[::10])]`. Then add
# `replay=True`, and time both fits.
