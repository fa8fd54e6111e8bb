# %% [markdown]
# # Your own network
#
# `fit` takes any function that makes a `torch.nn.Module`. Here a small CNN with BatchNorm reads the
# value of a handwritten digit, from the 8 × 8 images that ship with scikit-learn. It trains only on
# 0 to 4. Will it notice when it is shown 5 to 9?

# %%
import numpy as np
from sklearn.datasets import load_digits
from torch import nn

from repulsive import FromPool, Repulsive, fit, plots

digits = load_digits()
images, values = digits.images[:, None] / 16, digits.target
training = np.arange(len(images)) % 2 == 0
x, y = images[training & (values < 5)], values[training & (values < 5)] / 4


def make():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(),
        nn.Flatten(), nn.Linear(8 * 6 * 6, 32), nn.ReLU(), nn.Linear(32, 1),
    )  # fmt: skip


settings = {"members": 10, "steps": 1000, "batch_size": 32}
plain = fit(make, x, y, seed=0, **settings)

# %% [markdown]
# Repulsion needs inputs that are unlike the data, but it needs no labels for them. Real ones work
# best. Suppose that we have unlabelled images of 5, 6 and 7, and none of 8 or 9.

# %%
unlabelled = FromPool(images[training & np.isin(values, [5, 6, 7])])
method = Repulsive(plain, unlabelled, n_points=16, weight=0.05, bandwidth=0.3, redraw=True)
repelled = fit(make, x, y, method, seed=1, **settings)

predictions = repelled(images[~training])  # (members, rows, outputs)
predictions.shape, type(repelled.member(0))

# %% tags=["remove-input"]
from support import style  # noqa: F401  This sets the look of the figures.

# %% tags=["nbval-ignore-output"]
import matplotlib.pyplot as plt

spreads = {"plain": plain(images[~training]).std(0)[:, 0], "repelled": predictions.std(0)[:, 0]}
_, (left, right) = plt.subplots(1, 2)
plots.loss_history(repelled.history, ax=left).set_title("the two terms")
for name, spread in spreads.items():
    medians = [spread[values[~training] == digit].median() for digit in range(10)]
    right.plot(medians, "o-", label=name)
right.axvspan(4.5, 9.5, color="0.93")
right.set(xlabel="digit", title="members' spread", xticks=range(10), ylim=(0, None))
right.legend()
plt.show()

# %% tags=["remove-input", "nbval-ignore-output"]
from sklearn.metrics import roc_auc_score

from support.page import caption, say

caption(
    "your-network",
    "Both loss terms, and the median spread on held-out images. Grey digits had no labels.",
    "The two loss terms fall. The spread is low on digits 0 to 4, and higher on most of the rest.",
)
unfamiliar = values[~training] >= 5
areas = {name: roc_auc_score(unfamiliar, spread) for name, spread in spreads.items()}
say(f"""
    As a detector of unfamiliar digits, the spread has an area under the ROC curve of
    {areas["plain"]:.2f} for the plain ensemble, and {areas["repelled"]:.2f} with repulsion. That is
    one seed, with untuned settings. Repulsion widens the spread, but here it detects new digits
    about as well as the plain ensemble.
""")

# %% [markdown]
# ## Choosing the settings
#
# - Scale inputs and targets to about 1. Unlike the regressor, `fit` leaves them as they are.
# - Set `bandwidth` to how far apart you want the members, in the units of the targets.
# - Raise `weight` until the error in `history` starts to suffer. If repulsion never acted, as with
#   a bandwidth far too small, `fit` warns you.
# - `fit` also takes `optimizer`, `error`, `lr`, `weights`, `dtype` and `device`, and a list of
#   methods. See the [API reference](../book/api.md).
# - For several inputs, pass a dict of tensors as keyword arguments, or a tuple as positional ones.
#   Several outputs reach your `error` unchanged. [Pretrained models](17_pretrained_models.ipynb)
#   and [Extending the library](18_extending.ipynb) show both.
#
# ## Classes
#
# For a classifier, repel the probabilities, with `transform`. The pool need not be sorted: here it
# holds all ten digits, and the labels hold the networks in place on the five that they know.
# Predict with the plain members, and score a row by how far the repelled ones part from them.

# %% tags=["nbval-ignore-output"]
from sklearn.metrics import roc_auc_score


def classifier():
    return nn.Sequential(*make()[:-1], nn.Linear(32, 5))


labels, softmax = values[training & (values < 5)], nn.Softmax(-1)
options = {"error": nn.functional.cross_entropy, "members": 4, "steps": 800, "batch_size": 32}
taught = fit(classifier, x, labels, **options)

pool = FromPool(images[training])
push = Repulsive(taught, pool, n_points=32, weight=1, bandwidth=0.5, redraw=True, transform=softmax)
parted = fit(classifier, x, labels, push, seed=1, **options)

probabilities = softmax(taught(images[~training])).mean(0)
novelty = (softmax(parted(images[~training])) - probabilities).square().sum(-1).mean(0)
scores = {"plain doubt": -probabilities.amax(1), "repulsion": novelty}
detection = {name: roc_auc_score(values[~training] >= 5, score) for name, score in scores.items()}
print("area under the ROC curve:", {name: round(area, 3) for name, area in detection.items()})

# %% [markdown]
# No one `weight` suits all pools, and too strong a push does harm.
# [`RepulsiveClassifier`](16_your_classes.ipynb) chooses it for you.
#
# ## A DataLoader and early stopping
#
# `Trainer` is the same loop, a step at a time. It keeps the optimisers' state, takes batches of any
# size, and its `ensemble` can be used between steps. Here it stops once five epochs have not
# lowered the error on a validation set, and then goes back to the best weights.

# %% tags=["nbval-ignore-output"]
import copy

import torch
from torch.utils.data import DataLoader, TensorDataset

from repulsive import Trainer

rows = TensorDataset(torch.tensor(x), torch.tensor(y))
shuffler = torch.Generator().manual_seed(0)
loader = DataLoader(TensorDataset(*rows[100:]), batch_size=32, shuffle=True, generator=shuffler)
x_valid, y_valid = rows[:100]

trainer = Trainer(make, method, members=10, seed=2, lr=3e-3)
errors = []
for epoch in range(100):
    for x_batch, y_batch in loader:
        trainer.step(x_batch, y_batch)
    errors.append((trainer.ensemble(x_valid).mean(0)[:, 0] - y_valid).square().mean().item())
    if errors[-1] == min(errors):
        best_epoch, best = epoch, copy.deepcopy(trainer.ensemble.state_dict())
    elif epoch - best_epoch == 5:
        break
trainer.ensemble.load_state_dict(best)
print(f"kept epoch {best_epoch + 1} of {epoch + 1}, with a validation error of {min(errors):.4f}")

# %% [markdown]
# For a schedule, pass a function as `lr`, or set `trainer.lr` between steps.
#
# ## Saving
#
# An ensemble is one file, with its history and its draws. The file holds no code, so loading needs
# your `make`. One that builds another network is refused, and so is a damaged file.

# %%
from pathlib import Path
from tempfile import TemporaryDirectory

from repulsive import Ensemble

with TemporaryDirectory() as directory:
    path = Path(directory, "digits.safetensors")
    trainer.ensemble.save(path)
    loaded = Ensemble.load(path, make)

torch.equal(loaded(x_valid), trainer.ensemble(x_valid))

# %% [markdown]
# Pass an ensemble in place of `make`, to `fit` or to `Trainer`, to train copies of it further.
#
# ## Checkpoints and interrupts
#
# To resume exactly, in this process or another, save the trainer's `state_dict`. It holds the
# members, their optimisers, the position in the schedule and the random streams.

# %%
with TemporaryDirectory() as directory:
    torch.save(trainer.state_dict(), Path(directory, "checkpoint.pt"))
    resumed = Trainer(make, method, members=10, seed=2, lr=3e-3)
    resumed.load_state_dict(torch.load(Path(directory, "checkpoint.pt"), weights_only=True))

print(torch.equal(resumed.step(x_valid, y_valid), trainer.step(x_valid, y_valid)))

# %% [markdown]
# Ctrl-C leaves every member at the same step. A trainer can then go on. After `fit`, the
# `KeyboardInterrupt` holds the members in its `ensemble` attribute: in a notebook, that is
# `sys.last_exc.ensemble`.
#
# ## The three paths
#
# Each member ends as if a plain loop had trained it alone. There are three ways to get that result,
# and a fit takes the fastest one that applies:
#
# | Path | Your Python runs | It is taken if |
# |---|---|---|
# | replayed | In the first steps. Later ones repeat the recorded kernels | The network, the error and the penalties consist of PyTorch's and this library's code, without hooks; or you pass `replay=True` |
# | batched | At every step, once for many members | The members are small and differ only in their tensors, and the first step matches a plain one |
# | plain | At every step, on each member's own module | Otherwise, or with `vectorize=False`. Hooks, branches on values and unusual optimisers go here |
#
# The library never inspects your code, so a subclass of your own is not replayed by default.
# `replay=True` declares that a step is pure, as `jax.jit` requires: it runs the same operations
# every time, reads no Python value that changes, and has no side effects.


# %%
class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = nn.Linear(64, 32), nn.Linear(32, 1)

    def forward(self, images):
        return self.output(self.hidden(images.flatten(1)).relu())


print(repelled.training_path)
for options in {}, {"replay": True}, {"vectorize": False}:
    print(fit(Regressor, x, y, members=4, steps=10, **options).training_path)

# %% [markdown]
# [Performance](13_performance.ipynb) shows what each path costs. On every path, repulsive points
# stay out of BatchNorm's statistics.
#
# ## In your own training loop
#
# The second term of [Equation 1](01_idea.ipynb#The-loss) is also a plain function. It is the one
# that `fit` runs.

# %%
from repulsive import similarity_loss, squared_error

network, reference = make(), plain.member(0)
batch, targets = (tensor.float() for tensor in rows[:32])
points = torch.tensor(images[values == 5][:16]).float()

error = squared_error(network(batch), targets[:, None]).mean()
similarity = similarity_loss(network(points), reference(points), bandwidth=0.3)
(error + 0.05 * similarity).backward()

# %% tags=["hide-input"]
from support.page import checks

restored = (loaded(x_valid).mean(0)[:, 0] - y_valid).square().mean().item()
with checks():
    assert min(areas.values()) > 0.85
    assert abs(areas["plain"] - areas["repelled"]) < 0.05
    assert spreads["repelled"][unfamiliar].median() > spreads["plain"][unfamiliar].median()
    assert ((repelled(x)[..., 0].numpy() - y) ** 2).mean() < 0.003
    assert 1 - detection["repulsion"] < 0.7 * (1 - detection["plain doubt"])
    assert epoch < 99
    assert abs(restored - min(errors)) < 1e-6 < errors[0] / 3 - restored
    assert repelled.training_path.name == "replayed"
    assert torch.equal(resumed.ensemble(x_valid), trainer.ensemble(x_valid))

# %% [markdown]
# ## Something to try
#
# Give the unlabelled pool all of 5 to 9. Does the spread on 8 and 9 grow? Then put
# `nn.Dropout(0.2)` before the last layer, and look at `repelled.training_path` again.
