"""The layout of every plot. The user's names may be long, and in any script."""

from __future__ import annotations

import contextlib
import textwrap
import unicodedata
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from exarl_lite import storage
from exarl_lite.console import tell

_WIDTH, _HEIGHT, _PANEL_HEIGHT, _LINE_HEIGHT = 8.0, 4.5, 2.0, 0.2  # inches
_TITLE_COLUMNS, _LABEL_COLUMNS, _SIDE_COLUMNS, _MOST_LINES = 70, 80, 32, 6


def new_figure(x_label: str, *y_labels: str) -> tuple[Figure, *tuple[Any, ...]]:
    figure = Figure((_WIDTH, _HEIGHT), layout="constrained")  # no pyplot: no window or global state
    panels = figure.subplots(len(y_labels), sharex=True, squeeze=False)[:, 0]
    for axes, label in zip(panels, y_labels, strict=True):
        axes.set(ylabel=label)
        axes.grid(alpha=0.3)
    panels[-1].set(xlabel=x_label)
    return figure, *panels


def new_grid(rows: int, columns: int) -> tuple[Figure, Any]:
    """Panels that share no axis, as an array of (rows, columns)."""
    figure = Figure((_WIDTH, _HEIGHT), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.grid(alpha=0.3)
    return figure, grid


def save_figure(figure: Figure, heading: str, path: Path, columns: int) -> Path:
    """One legend with `columns` columns goes below the panels."""
    rows, across = figure.axes[0].get_gridspec().get_geometry()  # type: ignore[union-attr]
    set_title = figure.suptitle if across > 1 else figure.axes[0].set_title
    texts = {set_title(heading): _TITLE_COLUMNS}
    texts |= {axes.xaxis.label: _LABEL_COLUMNS // across for axes in figure.axes}
    texts |= {axes.yaxis.label: _SIDE_COLUMNS for axes in figure.axes}
    by_label: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        by_label |= zip(labels, handles, strict=True)
    if by_label:
        legend = figure.legend(
            by_label.values(), by_label, loc="outside lower center", ncols=columns, frameon=False
        )
        texts |= dict.fromkeys(legend.get_texts(), _LABEL_COLUMNS)
    lacking = set().union(*(_make_legible(text, width) for text, width in texts.items()))
    if lacking:
        tell(
            f"No font here has {''.join(sorted(lacking))[:20]}, so {path.name} shows codes for it."
        )
    lines = sum(text.get_text().count("\n") + (columns == 1) for text in texts)
    panels = max(_HEIGHT, _PANEL_HEIGHT * (rows + 1))
    figure.set_figheight(panels + _LINE_HEIGHT * max(0, lines - 5))
    with storage.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with storage.replacing(path) as draft:
        figure.savefig(draft, dpi=110)
    return path


def _make_legible(text: Text, columns: int) -> set[str]:
    """Wrap the text and find fonts for it. Return the characters that no font has."""
    content = " ".join(text.get_text().split())
    usual = font_manager.findfont(text.get_fontproperties())
    lacking, families = _lacking(set(content), usual), list(text.get_fontfamily())
    for font in font_manager.fontManager.ttflist if lacking else ():
        is_plain = font.style == "normal" and "Last Resort" not in font.name  # which draws boxes
        if lacking and is_plain and (rest := _lacking(lacking, font.fname)) != lacking:
            lacking, families = rest, [*families, font.name]
    content = "".join(x.encode("unicode_escape").decode() if x in lacking else x for x in content)
    if any(unicodedata.east_asian_width(x) == "W" for x in content):
        columns //= 2
    wrapped = textwrap.fill(content, columns, max_lines=_MOST_LINES, placeholder=" ...")
    text.set(text=wrapped, fontfamily=families, parse_math=False)
    return lacking


def _lacking(characters: set[str], font_file: str) -> set[str]:
    with contextlib.suppress(OSError, RuntimeError):  # the font has been removed
        font = FT2Font(font_file)
        return {x for x in characters if not font.get_char_index(ord(x))}
    return characters
