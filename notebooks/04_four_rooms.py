# %% [markdown]
# # Four rooms, from pixels
#
# Does repulsion still work when the inputs are images? An agent has walked through one corner of a
# maze, and found a single reward of 0.5. A small convolutional network learns the reward from the
# frames that it saw. For the agent to want to leave, some sampled network must imagine a better
# reward elsewhere.
#
# **C4** (section 3.2): only repulsion imagines high rewards in the unseen rooms while it fits the
# seen cells. **C5** (appendix C.2): that needs real frames as repulsive points. Frames of random
# pixels do not work.
#
# ## The experiment

# %% tags=["parameters"]
SEED, MEMBERS, BATCH = 0, 50, 2

# %% tags=["experiment"]
import numpy as np
from scipy.sparse.csgraph import shortest_path

from repulsive.envs import FourRooms

maze = FourRooms(rewards={(4, 4): 0.5})
cells = np.array(maze.cells)
frames = np.stack([maze.frame(cell) for cell in maze.cells]).astype(np.float32)
rewards = np.array([maze.rewards.get(cell, 0.0) for cell in maze.cells])

# The agent has seen the 43 cells that are the fewest steps from its start.
distances = shortest_path(np.abs(cells[:, None] - cells).sum(2) == 1, indices=0)
seen = np.isin(np.arange(len(cells)), distances.argsort(kind="stable")[:43])

# 500 frames in which each pixel is drawn from the training set's pixels.
noise = np.random.default_rng(SEED).choice(frames[seen].reshape(-1, 3), (500, 13, 13))

# %% [markdown]
# `rooms_cnn` is the network of appendix C.1: two convolutions of 3 and 6 channels, each with a ReLU
# and pooling, and one linear layer. The paper draws repulsive frames from the possible ones, "in or
# out of the training distribution". We judge its claims on that, and also try drawing only frames
# that the agent has not visited.

# %% tags=["experiment"]
from repulsive import Bootstrap, FromPool, Repulsive, fit
from repulsive.paper import rooms_cnn

pools = {"any frame": frames, "unvisited frames": frames[~seen], "random pixels": noise}
centre, scale = frames[seen].mean((0, 1, 2)), frames[seen].std((0, 1, 2))  # for each colour
standard = lambda pictures: (pictures - centre) / scale


def train(method=None, members=MEMBERS, seed=2 * SEED + 1, dropout=0.0):
    x, y = standard(frames[seen]), rewards[seen]
    budget = {"batch_size": BATCH, "steps": 200 * 43 // BATCH}  # 200 epochs
    return fit(lambda: rooms_cnn(dropout), x, y, method, members=members, seed=seed, **budget)


def repel(pool, weight=2):
    points = FromPool(standard(pool))
    return train(Repulsive(reference, points, n_points=5, weight=weight, bandwidth=0.5))


reference = train(members=1, seed=2 * SEED)
ensembles = {"plain": train(), "bootstrap": train(Bootstrap()), "dropout": train(dropout=0.2)}
ensembles |= {name: repel(pool) for name, pool in pools.items()}

# Each member's predicted reward with the agent in each cell: (members, cells).
maps = {name: each(standard(frames))[..., 0].numpy() for name, each in ensembles.items()}

# %% tags=["hide-input", "nbval-ignore-output"]
from support.explorer import Explorer
from support.intervals import share
from support.maze import draw_frames, draw_layout, draw_maps
from support.page import checks, figure, table, verdict
from support.style import panels

upper = {name: values.mean(0) + values.std(0) for name, values in maps.items()}
guess = reference(standard(frames)).numpy().ravel()
drawing, axes = panels(2, 3, height=4.5)
draw_layout(axes[0, 0], maze, seen)
draw_maps(axes[1, :1], maze, {"reference": guess}, seen, bar=False)
for row, name in zip(axes, ["any frame", "unvisited frames"], strict=True):
    sample = maps[name][(maps[name][:, ~seen].mean(1) > 0.5).argmax()]
    draw_maps(row[1:], maze, {name: upper[name], "one sample": sample}, seen)
figure(
    drawing,
    "rooms",
    f"""The paper's Figure 2. The layout has the visited cells in teal and the reward in light blue.
    The other maps show the predicted reward with the agent in each cell. In the middle is the mean
    plus one standard deviation of {MEMBERS} repelled networks, and on the right the first of them
    whose unvisited cells average more than 0.5. Dots mark visited cells. The colours stop at 0 and
    1.""",
    """Six maps of a maze. The reference is dark except at the reward. Repelled networks are bright
    in the unvisited rooms, and with any frame allowed, also in the visited ones.""",
)

# %% [markdown]
# Bright means worth a visit. The reference sees nothing but the known reward. Repelled networks
# light up the unvisited rooms. But as the paper states the method, in the top row, they also light
# up the dotted cells, which are known to pay nothing. Only with unvisited frames do those stay
# dark. The paper's rivals imagine nothing:

# %% tags=["hide-input", "nbval-ignore-output"]
rivals = ["plain", "bootstrap", "dropout"]
drawing, axes = panels(1, 3, height=2.3)
draw_maps(axes, maze, {name: upper[name] for name in rivals}, seen)
figure(
    drawing,
    "rooms-rivals",
    "The paper's Figure 7: the mean plus one standard deviation, for each rival.",
    "Three maps of the maze, all dark in the unvisited rooms.",
)

# %% [markdown]
# ## Which frames to repel at
#
# Each row shows the five repulsive frames of the first member, and what all members achieve.


# %% tags=["hide-input", "nbval-ignore-output"]
def repulsive_frames(name, member):
    return ensembles[name].draws["points"][member].numpy() * scale + centre


drawing, axes = panels(3, 6, height=4)
for row, name in zip(axes, pools, strict=True):
    draw_frames(row[:5], repulsive_frames(name, 0), name)
    draw_maps(row[5:], maze, {"mean + sd": upper[name]}, seen)
figure(
    drawing,
    "repulsive-frames",
    """Repulsive frames and their effect. The first two rows answer to the paper's Figure 5, and
    the last to its Figure 6. The orange pixel is the agent.""",
    """Three rows of five frames and a map. Real frames light up the unvisited rooms, and frames of
    random pixels leave them dark.""",
)

# %% [markdown]
# In the table, *optimism* is the mean plus one standard deviation, averaged over unvisited cells. A
# sample *lures* the agent out if it predicts more than 0.5 in some unvisited cell. Nothing is
# clamped.

# %% tags=["experiment", "hide-input"]
from benchmarks.claims import measures

results = {name: measures.of_maps(values, rewards, seen) for name, values in maps.items()}

# %% tags=["remove-input", "nbval-ignore-output"]
rows = {
    f"repulsion, {name}" if name in pools else name: {
        "RMSE on seen cells": row["RMSE"],
        "optimism": row["optimism"],
        "samples that lure (95% interval)": share(maps[name][:, ~seen].max(1) > 0.5),
    }
    for name, row in results.items()
}
table(rows, "method")

# %% [markdown]
# With any frame allowed, some repulsive frames are visited ones. With $\lambda = 2$, such a frame
# outweighs its one data point, and the member learns a false reward there. Step through the members
# to see it. Crosses mark where the agent stands in a member's repulsive frames. About half of the
# members are pushed downwards, into blue, which the maps above hide.


# %% tags=["hide-input", "nbval-ignore-output"]
def sampled_maps(member):
    drawing, axes = panels(1, 2, height=3.1)
    names = ["any frame", "unvisited frames"]
    draw_maps(axes, maze, {name: maps[name][member - 1] for name in names}, seen, signed=True)
    for ax, name in zip(axes, names, strict=True):
        blue = repulsive_frames(name, member - 1)[..., 2]
        _, rows, columns = np.nonzero(blue < 10)  # Only the agent has no blue.
        ax.plot(columns, rows, "X", color="white", markeredgecolor="black", markersize=9)
    return drawing


Explorer(sampled_maps, {"member": range(1, 21)}, "A member's reward map and repulsive frames.")

# %% [markdown]
# ## Verdict

# %% tags=["remove-input", "nbval-ignore-output"]
from benchmarks.claims.evidence import judged

scored = {
    name: "RMSE {RMSE:.2f}, optimism {optimism:.2f}".format(**results[name]) for name in pools
}
c4 = verdict(
    **judged("C4", results),
    ours=f"""any frame: {scored["any frame"]}; unvisited frames: {scored["unvisited frames"]};
        rivals' optimism at most {max(results[name]["optimism"] for name in rivals):.2f}""",
)
c5 = verdict(
    **judged("C5", results),
    ours=f"""random pixels imagine nothing ({scored["random pixels"]}), as the paper says; but its
        own frames spoil the fit ({scored["any frame"]})""",
)

# %% tags=["hide-input"]
with checks():
    assert (c4, c5) == ("partly", "partly")
    assert results["any frame"]["RMSE"] > 0.15
    assert results["any frame"]["optimism"] > 0.4
    assert max(results[name]["optimism"] for name in [*rivals, "random pixels"]) < 0.2
    assert results["plain"]["RMSE"] < 0.02
    assert guess[~seen].max() < 0.25
    assert 0.3 < np.mean(maps["unvisited frames"][:, ~seen].mean(1) < 0) < 0.7

# %% [markdown]
# ## What we had to choose
#
# - Our copy of the paper has no figures, so the layout, the goal and the visited cells are
#   stand-ins: the classic 13 × 13 maze, and the rule in the code above. The paper's own may fare
#   better.
# - Frames are centred and scaled for each colour channel.
# - The convolutions have padding 1, which the stated 3 × 3 × 6 output needs.
# - The paper gives 200 epochs and no batch size. We use two frames a step, which fitted the seen
#   cells best of 1, 2 and 4 on other seeds. The five repulsive frames join every step.
#
# ## Something to try
#
# Lower $\lambda$ from 2 to 0.02, in a new cell. Can a visited frame still overpower its data point,
# and what becomes of the optimism?
#
# ```python
# gentle = repel(frames, weight=0.02)(standard(frames))[..., 0].numpy()
# print("RMSE:", np.sqrt(((gentle - rewards)[:, seen] ** 2).mean(1)).mean())
# print("optimism:", (gentle.mean(0) + gentle.std(0))[~seen].mean())
# ```
