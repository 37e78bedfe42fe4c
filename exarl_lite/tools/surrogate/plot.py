"""Draws what a learned model predicts over a real episode, when it is given only the actions."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from exarl_lite.envs.names import reading_names
from exarl_lite.run.output import folder
from exarl_lite.run.output.figures import new_figure, save_figure
from exarl_lite.tools.surrogate.learned_model import LearnedModel
from exarl_lite.trajectory import Array, Timesteps

_PREDICTIONS = 100
_MOST_ENTRIES, _MOST_STEPS = 8, 200


def open_loop(model: LearnedModel, real: Timesteps, span: int) -> list[Array]:
    """Predictions that begin from the real history once in every `span` steps.

    Each is (predictions, steps + 1, entries), where the last entry is the reward.
    """
    rng, member = np.random.default_rng(0), np.arange(_PREDICTIONS) % model.members
    state, count, stretches = model.initial_state(_PREDICTIONS), len(real.episode_start), []

    def real_step(t: int) -> Timesteps:
        return real.select([t] * _PREDICTIONS)

    for first in range(0, count - 1, span):
        steps, imagined = real_step(first), state
        values = [_entries(steps)]
        for t in range(first, min(first + span, count - 1)):
            action = real_step(t + 1).previous_action
            steps, imagined, _, _ = model.step(steps, imagined, action, member, rng)
            values.append(_entries(steps))
            state = model.state_after(real_step(t), state)
        stretches.append(np.stack(values, axis=1))
    return stretches


def _entries(steps: Timesteps) -> Array:
    reward = np.where(steps.episode_start, np.nan, steps.previous_reward)
    return np.column_stack([*(x.reshape(len(x), -1) for x in steps.observation), reward])


def plot_predictions(run_dir: Path, path: Path | None) -> Path:
    model = LearnedModel(run_dir)
    real = model.latest_episode().select(np.s_[: _MOST_STEPS + 1])
    span = model.settings["imagined_steps"]
    stretches, values = open_loop(model, real, span), _entries(real)
    names = reading_names(model.env.own_parts, model.env.names)
    shown = {**dict(enumerate(names[:_MOST_ENTRIES])), -1: "reward"}
    figure, *panels = new_figure("step", *shown.values())
    for axes, entry in zip(panels, shown, strict=True):
        for index, stretch in enumerate(stretches):
            low, middle, high = np.percentile(stretch[:, :, entry], (5, 50, 95), axis=0)
            time = index * span + np.arange(len(middle))
            label = "90% of the predictions"
            axes.fill_between(time, low, high, color="C1", alpha=0.25, linewidth=0, label=label)
            axes.plot(time, middle, color="C1", label="median prediction")
        axes.plot(values[:, entry], color="C0", label="real")
        if room := np.nanmax(values[:, entry]) - np.nanmin(values[:, entry]):
            low, high = axes.get_ylim()  # without feedback, an unstable plant leaves the picture
            least, most = np.nanmin(values[:, entry]) - room, np.nanmax(values[:, entry]) + room
            axes.set_ylim(max(low, least), min(high, most))
    heading = (
        f"The model over a recent episode of training, given only its actions. It begins again "
        f"from the real readings every {span} steps."
    ) + f" These are the first {_MOST_ENTRIES} of {len(names)}." * (len(names) > _MOST_ENTRIES)
    return save_figure(figure, heading, path or run_dir / folder.PLOTS / "Model_plot.png", 3)
