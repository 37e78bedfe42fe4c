"""Converts what earlier releases stored to the current format, in memory, as it is loaded.

No other module knows formats 1 and 2. The numbers and names here describe those releases, so they
must not follow a change elsewhere in the package.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Content = dict[str, Any]

# A run may be older than these settings. Each value makes it behave as it did without the setting.
_LATER_SETTINGS = {
    "action_repeat": 1,
    "action_smoothing": 0,
    "eval_actions": "greedy",
    "joint_actions": False,
    "learning_rate_schedule": "constant",
    "muon": False,
    "weight_decay": 0,
    **dict.fromkeys(("initial_noise", "crash_penalty", "step_budget", "teacher", "demonstrations")),
}


def upgrade_config(values: Content, version: int) -> Content:
    """Only a run's config has a seed. Any other, such as `best.json`, takes today's defaults."""
    if version >= 3 or "seed" not in values:
        return values
    interval = 1 if values.get("workflow") == "async" else None  # or it would get a notice
    return _LATER_SETTINGS | {"weights_interval": interval} | values


def upgrade_json(content: Content, version: int, path: Path) -> Content:
    """Convert any stored JSON file but a config. A damaged one is left for its reader to report."""
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        if path.name == "checkpoint.json":
            _upgrade_manifest(content, version, path.parent.parent)
        elif path.name == "policy.json" and version == 1:
            _upgrade_spec(content["spec"])
        elif path.name == "summary.json" and version == 1:
            content |= {"eval_length": None, "baseline_return": None, "baseline_info": {}}
        elif path.match("score-*.json") and version == 2:  # from `tune`
            content["episodes"] = []
    return content


def _upgrade_spec(spec: Content) -> None:
    """In format 1, the way to act followed from the names of the heads."""
    ways = {"q_values": "greedy_q", "advantage": "greedy_q", "logits": "categorical"}
    ways["mean"] = "gaussian"
    spec["acting"] = next((ways[head] for head in spec["heads"] if head in ways), "uniform")
    spec |= {"dueling": "advantage" in spec["heads"], "takes_action": False, "soft_clip": False}
    for encoder in spec["encoders"]:
        encoder["layers"] = encoder.pop("blocks")


def _upgrade_manifest(manifest: Content, version: int, run_dir: Path) -> None:
    counters = manifest["counters"]
    manifest["format_version"] = version  # for `upgrade_arrays`
    manifest["settings"] = upgrade_config(manifest["settings"], version)
    if counters.get("scores"):  # a checkpoint of format 3 can still hold the scores of format 2
        counters["scores"] = {"eval_horizon": None, "eval_each": []} | counters["scores"]
    if version > 1:
        return
    _upgrade_spec(manifest["blueprint"]["spec"])
    counters["simulator_steps"] = counters["env_steps"]
    for key in manifest["lossy"]:  # Python objects were stored as text, which cannot be compared
        del manifest["settings"][key]
    tables = (name for name in manifest["log_sizes"] if name.endswith(".csv"))
    manifest["log_lines"] = {x: _lines_in(run_dir / x, manifest["log_sizes"][x]) for x in tables}
    manifest["other_networks"] = {}


def _lines_in(table: Path, size: int) -> int:
    """Count the lines that made up `size` bytes, even if an editor has changed the line ends."""
    lines = 0
    with contextlib.suppress(OSError), table.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            if (size := size - len(line.rstrip("\n").encode()) - 1) < 0:
                break
            lines += 1
    return lines


def upgrade_arrays(state: Content, replays: Sequence[Content], version: int) -> None:
    """Add the arrays that a checkpoint lacks: to the learners' `state`, and to each replay."""
    import numpy as np  # reading a config must not import it

    if version >= 3:
        return
    # Format 1 kept no extreme values. Three standard deviations around the mean stand in for them.
    moments = re.findall(r"\b(reward|observation_\d+)_count", " ".join(state))
    for name in moments if version == 1 else ():
        count, mean, variance = (state[f"{name}_{x}"] for x in ("count", "mean", "variance"))
        extremes = state[f"{name}_extremes"] = np.full((16, 2, mean.size), -np.inf)
        state[f"{name}_seen"], state[f"{name}_calm"] = count * (count > 16), np.array(64)
        if count > 16:
            spread = 3 * np.sqrt(variance)
            extremes[:] = np.reshape([spread - mean, spread + mean], (2, -1))
    # Neither format noted where the episodes that were under way would continue.
    for replay in replays:
        for prefix in [x.removesuffix("following") for x in replay if x.endswith("following")]:
            replay[f"{prefix}tails"] = np.zeros((0, 3), np.int64)
            if (states := replay.get(f"{prefix}state")) is not None:
                replay[f"{prefix}waiting"] = np.zeros((0, 4), np.int64)
                replay[f"{prefix}waiting_state"] = states[:0]


def upgrade_teaching(
    state: Content,
    replays: Sequence[Content],
    settings: Content,
    fingerprints_of: Callable[[Content, int], Any],  # of a buffer's first so many transitions
) -> None:
    """Format 2 kept advice as the last part of an observation, and had no fingerprints."""
    import numpy as np

    for replay in replays:
        parts = sum(name.startswith("imitation.observation_") for name in replay)
        if parts and "imitation.extras.advice" not in replay:
            replay["imitation.extras.advice"] = replay.pop(f"imitation.observation_{parts - 1}")
    if "imitation.fingerprints" in state or not state.get("imitation.prepared") or len(replays) > 1:
        return
    # With one learner, a buffer begins with the demonstrations, unless it has overwritten them.
    (replay,), own = replays, "imitation."
    if settings["teacher"] is None and f"{own}following" in replay:
        buffer = {x.removeprefix(own): y for x, y in replay.items() if x.startswith(own)}
        state["imitation.fingerprints"] = fingerprints_of(buffer, len(buffer["following"]))
    elif 0 < len(following := replay.get("following", ())) < settings["buffer_capacity"]:
        rows = np.arange(len(following))
        last = np.argmax(np.maximum.accumulate(following) == rows)  # no link leads past their end
        count = np.count_nonzero((following != rows)[:last])
        has_demonstrations = np.count_nonzero(following != rows) >= state["env_steps"] + count
        if has_demonstrations:
            state["imitation.fingerprints"] = fingerprints_of(replay, int(count))


def upgrade_policy_notes(notes: Mapping[str, float], scoring: int) -> dict[str, float]:
    """Format 1 did not note how a policy was scored. `scoring` is that of its run's checkpoint."""
    return {"scoring": scoring, **notes}


def step_count_caveat(version: int) -> str | None:
    """Say why the `simulator_steps` of a checkpoint are too low, if they are."""
    return "an earlier version did not count the steps of its evaluations" if version == 1 else None


def original_run_dir(run_dir: Path, file: Path) -> str | None:
    """Find the run that this one was copied from, together with `file`. Format 1 did not note it.

    The first episodes of a run and of its copy have the same times, to the millisecond.
    """
    for old_root in reversed(file.parents):
        for root in run_dir.parents:
            original = old_root / run_dir.relative_to(root)
            with (
                contextlib.suppress(OSError),
                (run_dir / "episodes.csv").open("rb") as one,
                (original / "episodes.csv").open("rb") as other,
            ):
                if run_dir != original and one.read(200) == other.read(200):
                    return str(original)
    return None
