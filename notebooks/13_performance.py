# %% [markdown]
# # Performance
#
# How fast is `fit`, beside the other ways to train an ensemble?
#
# ## Small networks
#
# All contenders do the same job in one run: Adam on [Equation 1](01_idea.ipynb#The-loss), with the
# same network, batch size and number of steps.

# %% tags=["remove-input"]
import pandas as pd

from benchmarks import study
from support.page import figure, listed, say, stored, table
from support.style import BLUE, GREEN, GREY, INDIGO, ORANGE, PINK, RED, panels

speed, calls = study.load("speed"), study.load("interfaces").set_index("call")
brought = study.load("networks")
jobs = pd.DataFrame(speed.attrs["settings"]["jobs"]).T
by_job = lambda name, how="median": speed.pivot_table(name, "job", "trainer", how).loc[jobs.index]
seconds = by_job("seconds")
ratios = seconds.div(seconds["fit"], axis=0)

# %% tags=["hide-input", "nbval-ignore-output"]
marks = {
    "plain loop": (BLUE, "o"),
    "torch.func recipe": (GREEN, "s"),
    "JAX": (INDIGO, "D"),
    "scikit-learn": (ORANGE, "^"),
    "torchensemble": (PINK, "v"),
    "floor": (GREY, "|"),
}
low, high = (by_job("seconds", how).div(seconds["fit"], axis=0) for how in ("min", "max"))
drawing, ax = panels(height=4.2)
ax.axvspan(0.1, 1, color="0.95")
ax.axvline(1, color=RED, label="fit")
for name, (shade, marker) in marks.items():
    ax.hlines(jobs.index, low[name], high[name], color=shade)
    label = "torch.bmm alone" if name == "floor" else name
    ax.plot(ratios[name], jobs.index, marker, color=shade, label=label, markeredgewidth=1.5)
ax.set(xscale="log", xlim=(0.1, 150), xlabel="time, as a multiple of fit's", ylim=(8.6, -0.6))
ax.set_xticks([0.1, 0.3, 1, 3, 10, 30, 100], ["0.1", "0.3", "1", "3", "10", "30", "100"])
ax.grid(axis="y", color="0.9")
drawing.legend(loc="outside lower center", ncols=4)
figure(
    drawing,
    "speed",
    """Mean timings, with lines from the least to the most. To the right of the line,
    `fit` is faster, and in the grey area it is slower. JAX's compilation is not counted.""",
    "Time of five rivals relative to fit on nine jobs. Only JAX and the products alone come close.",
)

# %% tags=["remove-input", "nbval-ignore-output"]
paper = ratios.loc["paper, 50 members"]
peers = ratios.loc["1,000 rows", ["scikit-learn", "torchensemble"]].min()
losses = [f"{job} ({1 / ratio:.2f} times)" for job, ratio in ratios["JAX"].items() if ratio < 1]
say(f"""
    With 50 of the paper's networks, `fit` is {paper["plain loop"]:.0f} times as fast as a plain
    loop, {paper["torch.func recipe"]:.1f} times as fast as the recipe, and {paper["JAX"]:.1f} times
    as fast as compiled JAX. On 1,000 rows it is {peers:.1f} times as fast as the faster package.
    Once compiled, JAX is faster on: {listed(losses)}. A busy machine makes `fit` at most
    {ratios["fit, busy machine"].max():.1f} times slower.
""")

# %% tags=["remove-input", "nbval-ignore-output"]
columns = [
    "plain loop",
    "torch.func recipe",
    "JAX",
    "JAX, first call",
    "fit, busy machine",
]
table(pd.concat([seconds["fit"].rename("fit (s)"), ratios[columns]], axis=1), "multiples of fit")

# %% [markdown]
# - Times include set-up. `fit` uses all cores. Each PyTorch rival gets one thread or all, whichever
#   is faster.
# - The *plain loop* trains one network after another. We time two members and scale up.
# - The *recipe* is `torch.func`'s `stack_module_state` and `vmap`, with default Adam.
# - *JAX* is `vmap` over members inside `scan` over steps. Its *first call* includes compilation,
#   and is timed once. JAX's times vary by more than that costs on long jobs.
# - *scikit-learn* bags `MLPRegressor`s on all cores. It and *torchensemble* cannot repel, so they
#   run only the job without repulsive points and with whole epochs.
# - *`torch.bmm` alone* does only the hidden layers' products.
# - On the *busy machine*, another process spins on one core.
# - `fit`, JAX and the plain loop are timed twice, and the others once.
#
# The table gives each job's size (the CNN has no width), and the training RMSE that `fit` and the
# rivals reach. `fit` walks through shuffled epochs, which is a little less noisy than the rivals'
# draws with replacement.

# %% tags=["remove-input", "nbval-ignore-output"]
errors = by_job("rmse").drop(columns=["floor", "fit, busy machine"], errors="ignore")
others = errors.filter(regex="^(?!fit|own module)").agg(["min", "max"], axis=1)
sizes = jobs.drop(columns="columns").map(lambda value: f"{value:,}")
sizes.loc["CNN", "width"] = None
sizes["RMSE"] = errors["fit"].map("{:.3f}".format)
sizes["rivals'"] = others.apply(lambda row: "{:.3f}–{:.3f}".format(*row), axis=1)
table(sizes, "job")
stored(speed, "speed")

# %% [markdown]
# To rerun this page's timings on Linux, first `pip install -c constraints.txt ".[peers]"`. CUDA is
# unmeasured.
#
# ## The networks that people bring
#
# A larger network keeps a core busy by itself. So the rival here is a plain loop with fused Adam,
# in a process for each core, each of which trains its share of the members. Its processes have
# started before the clock does, while our set-up is counted. All train on the squared error of
# 2,000 rows, in shuffled batches of 64. The networks from the residual CNN to the LSTMs on tokens
# are subclasses, so they are replayed only with `replay=True`.

# %% tags=["hide-input", "nbval-ignore-output"]
work = pd.DataFrame(brought.attrs["settings"]["jobs"]).T
by_work = lambda name, how: brought.pivot_table(name, "job", "trainer", how).loc[work.index]
taken = by_work("seconds", "median")
rival = taken["a process for each core"]
gain, least, most = (
    by_work("seconds", how).rdiv(rival, axis=0) for how in ("median", "max", "min")
)
DECLARED, STEPWISE = "fit, replay=True", "Trainer, replay=True"
ours = {DECLARED: (RED, "o"), "fit": (GREY, "s"), STEPWISE: (BLUE, "x")}
drawing, ax = panels(height=4.6)
ax.axvspan(0.1, 1, color="0.95")
ax.axvline(1, color="0.3", linewidth=1)
for name, (shade, marker) in ours.items():
    ax.hlines(work.index, least[name], most[name], color=shade)
    ax.plot(gain[name], work.index, marker, color=shade, label=name, markeredgewidth=1.5)
ax.set(xscale="log", xlim=(0.15, 7), ylim=(len(work) - 0.4, -0.6))
ax.set_xlabel("speed, as a multiple of the rival's")
ax.set_xticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
ax.minorticks_off()
ax.grid(axis="y", color="0.9")
drawing.legend(loc="outside lower center", ncols=3)
figure(
    drawing,
    "networks",
    """Against a process for each core. Mean of two timings, with a line between
    them. In the grey area we are slower.""",
    "Speed on twelve networks, for fit by default and with replay=True, and for Trainer.",
)

# %% tags=["remove-input", "nbval-ignore-output"]
paths_taken = by_work("path", "first")
shown = work.map("{:,}".format).assign(path=paths_taken["fit"])
shown["fit (s)"] = taken["fit"].map("{:.2f}".format)
for name, column in ("speed-up", "fit"), ("with replay=True", DECLARED), ("Trainer", STEPWISE):
    shown[name] = gain[column].map("{:.1f}".format)
table(shown, "network")
list_losses = lambda name: [f"{job} ({r:.2f})" for job, r in gain[name].items() if r < 1]
say(f"""
    **By default, `fit` loses on:** {"; ".join(list_losses("fit"))}. The plain path runs your Python
    for every member in one interpreter, while the baseline has one for each core.
    **With `replay=True`, it loses on:** {"; ".join(list_losses(DECLARED))}. A branch on a value
    cannot be replayed. LSTMs gain nothing, since both sides spend their time in the same kernel.

    **`Trainer` loses on {len(list_losses(STEPWISE))} of the {len(work)},** with `replay=True`. At
    every step it checks your batch, looks for edits to the members and wakes its threads, and the
    members take turns in the cache.
""")

# %% [markdown]
# ## Where the speed comes from
#
# 1. Small members are one batched network, so Python runs once a step and not once a member. Large
#    and recurrent ones gain nothing from that, and are recorded one by one.
# 2. From the first step, `fit` replays the recorded kernels into memory that it allocated once.
#    Modules, `vmap` and autograd are skipped. Constants are folded, images keep their channels
#    last, and dropout draws PyTorch's own masks with a faster kernel.
# 3. Members are split into partitions that fit the cache, and each core trains its own. The cores
#    synchronise only a few times a second.
#
# A fit uses these only [where they apply](11_your_network.ipynb#The-three-paths). This
# is what each path gives for the same MLP written as a subclass of `nn.Module`, as a multiple of
# the plain loop's speed. With a hook, two members stand for all, as in that loop.

# %% tags=["remove-input", "nbval-ignore-output"]
paths = speed[speed.trainer.str.startswith("own module")].groupby("trainer").path.first()
gains = seconds[paths.index].rdiv(seconds["plain loop"], axis=0).dropna().T
gains = gains.sort_values("paper, 50 members", ascending=False)
table(pd.concat([paths, gains.map("{:.1f}".format)], axis=1).loc[gains.index], "")

# %% [markdown]
# ## Everything else
#
# The regressor's tables have 20 columns, the classifier's images 784 pixels, and memory is the peak
# beyond the data. The regressor's peer is scikit-learn's bagging of 16 MLPs of the same size. The
# ensemble's is asking its members one by one: from eight members on, it evaluates up to eight rows
# for all members at once, after checking for edits. Chapters have
# [their own page](../book/run_times.md).

# %% tags=["remove-input", "nbval-ignore-output"]
duration = lambda value: f"{value:.1f} s" if value >= 0.1 else f"{1000 * value:.1f} ms"
shown = {
    "time": calls.seconds.map(duration),
    "memory": calls.megabytes.map("{:.0f} MB".format, na_action="ignore"),
    "peer": calls.peer.map(duration, na_action="ignore"),
}
table(pd.DataFrame(shown), "call")

# %% tags=["hide-input"]
from support.page import checks

with checks():  # Speed must not be bought with accuracy.
    assert (errors["fit"] < 1.1 * others["min"] + 0.003).all()
    assert set(paths) == {"replayed", "batched", "plain"}
    endings = by_work("loss", "median")
    assert (endings["fit"] < 1.25 * endings["a process for each core"] + 0.01).all()
    assert (endings[DECLARED] < 1.25 * endings["a process for each core"] + 0.01).all()
