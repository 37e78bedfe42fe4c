"""Draws a recorded episode: each reading and action, with set points, limits and the baseline."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from exarl_lite import storage
from exarl_lite.envs.names import Entries, numbered
from exarl_lite.errors import UsageError
from exarl_lite.run.output.figures import new_figure, save_figure
from exarl_lite.run.output.recorder import INFO
from exarl_lite.tools.recording import BASELINE, LEGEND, Legend
from exarl_lite.trajectory import Array

_MOST_ENTRIES = 10  # of an array with a panel for each. A wider one is drawn as an image
_MOST_INFO_PANELS = 4
_FLAGS = ("terminated", "truncated", "crashed")

Rows = Mapping[str, Array]  # of one episode, by the array's name


class _Trace(NamedTuple):
    array: str
    entry: int | None = 0  # None for all

    def of(self, rows: Rows) -> Array:
        values = rows[self.array].reshape(len(rows[self.array]), -1).astype(float)
        return values if self.entry is None else values[:, self.entry]


def plot_episode(path: Path, output: Path | None, key: str | None, number: int) -> Path:
    rows, others, legend = _episode(path, number)

    def trace_of(entry: Entries, offset: int = 0) -> _Trace:
        return _Trace(legend.parts[entry.part], entry.start + offset)

    points = {
        trace_of(x.reading): trace_of(x.target) if x.target else x.value for x in legend.set_points
    }
    limits: list[tuple[_Trace, float]] = []
    for name, value, entries in legend.limits:
        count = 0 if entries is None else entries.stop - entries.start
        own = [trace_of(entries, i) for i in range(count)] if entries else [_Trace(INFO + name)]
        limits += [(trace, value) for trace in own]
    marked = [*points, *(trace for trace, _ in limits)]
    labels = dict(_panels(rows, legend, _info_names(path, rows, key, marked), marked))
    labels = {x: y for x, y in labels.items() if x in marked or x not in points.values()}

    figure, *panels = new_figure("step", *labels.values())
    for axes, trace in zip(panels, labels, strict=True):
        if trace.entry is None:
            image = axes.imshow(
                trace.of(rows).T, aspect="auto", origin="lower", interpolation="nearest"
            )
            figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.02, 1)))
            axes.grid(visible=False)
            continue
        if trace.array in others:
            _draw(axes, trace, others, color="0.6", label="baseline")
        _draw(axes, trace, rows, color="C0", label="policy" * bool(others))
        if (target := points.get(trace)) is not None:
            values = (
                target.of(rows) if isinstance(target, _Trace) else [target] * len(rows["reward"])
            )
            axes.plot(values, "k--", drawstyle="steps-post", linewidth=1, label="set point")
        for value in (value for own, value in limits if own == trace):
            axes.axhline(value, color="C3", linestyle=":", label="limit")
    ending = next((flag for flag in reversed(_FLAGS) if flag in rows and rows[flag][-1]), "cut off")
    beside = f" (the baseline: {others['reward'].sum():.4g})" if others else ""
    heading = (
        f"{path.name}, episode {number}: return {rows['reward'].sum():.4g}{beside}, {ending} after "
        f"{len(rows['reward']):,} steps"
    )
    output = output or path.with_name(f"{path.stem}_episode_{number}.png")
    return save_figure(figure, heading, output, 4)


def _draw(axes: Any, trace: _Trace, rows: Rows, **style: Any) -> None:
    """`info` describes the plant after a step, so it lines up with the next observation."""
    line = trace.of(rows)
    style["drawstyle"] = "steps-post" if trace.array.startswith("action") else "default"
    marker = "." if len(line) < 3 or np.isnan(line).any() else None
    axes.plot(np.arange(len(line)) + trace.array.startswith(INFO), line, marker=marker, **style)


def _info_names(path: Path, rows: Rows, key: str | None, marked: list[_Trace]) -> list[str]:
    names = [name for name in rows if name.startswith(INFO)]
    if key is not None and INFO + key not in names:
        choices = ", ".join(name.removeprefix(INFO) for name in names) or "none"
        raise UsageError(f"--y cannot be {key!r}. Of info, {path.name} has {choices}.")
    limited = [name for name in names if _Trace(name) in marked]
    others = [INFO + key] if key else [] if limited else names[:_MOST_INFO_PANELS]
    return [*dict.fromkeys([*limited, *others])]


def _panels(
    rows: Rows, legend: Legend, info: list[str], marked: list[_Trace]
) -> Iterator[tuple[_Trace, str]]:
    for arrays, names in zip((legend.parts, _action_arrays(rows)), legend.names, strict=True):
        first = 0
        for array in arrays:
            size = rows[array][0].size
            own, first = names[first : first + size] or numbered(array, size), first + size
            entries = [
                i for i in range(size) if size <= _MOST_ENTRIES or _Trace(array, i) in marked
            ]
            if size > _MOST_ENTRIES:
                yield _Trace(array, None), array
            yield from ((_Trace(array, i), own[i]) for i in entries[:_MOST_ENTRIES])
    yield from ((_Trace(name), name.replace(INFO, "info: ")) for name in ("reward", *info))


def _action_arrays(rows: Rows) -> list[str]:
    return [name for name in rows if name.startswith("action.")] or ["action"]


def _episode(path: Path, number: int) -> tuple[Rows, Rows, Legend]:
    """The policy's rows, and the baseline's."""

    def rows_of(arrays: dict[str, Array]) -> Rows:
        own = arrays["episode"] == number
        return {name: x[own] for name, x in arrays.items() if not name.startswith("final_")}

    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        storage.check_format_version(arrays.pop("format_version").tolist(), path)
        arrays.pop("action_repeat", None)
        legend = Legend([name for name in arrays if name.startswith("observation")])
        if LEGEND in arrays:
            legend = TypeAdapter(Legend).validate_python(json.loads(str(arrays.pop(LEGEND))))
        baseline = {
            x.removeprefix(BASELINE): arrays.pop(x) for x in [*arrays] if x.startswith(BASELINE)
        }
        rows, count = rows_of(arrays), arrays["episode"].max() + 1
        others = rows_of(baseline) if number in baseline.get("episode", ()) else {}
        if missing := {*legend.parts, *_action_arrays(rows), "reward"} - rows.keys():
            raise KeyError(*sorted(missing))
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not a file from evaluate --record: {error!r}.") from None
    if not len(rows["reward"]):
        raise UsageError(f"--episode is {number}, but {path.name} has 0 to {count - 1}.")
    return rows, others, legend
