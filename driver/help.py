"""`--help`, made from the definition of the settings."""

from __future__ import annotations

import itertools
import textwrap

from exarl_lite.config.defaults import describe_default
from exarl_lite.config.settings import Settings, group_of

_USAGE = """\
Usage: python -m driver [--config FILE] [--KEY VALUE]...    train
       mpiexec -n 4 python -m driver ...                    train on 4 ranks
       python -m driver summary (RUN | --KEY VALUE...)      show the whole model
       python -m driver evaluate RUN [--episodes N] [--video FILE.mp4] [--KEY VALUE]...
       python -m driver export RUN --format onnx|saved_model|keras --output PATH

Later wins: the agent's defaults, the config (--config, else ./learner_cfg.json), the flags.
With no stop rule, a run ends at the env's reward threshold or at 500,000 steps.
Write a list as 64,64 and an empty one as [].
"""


def help_text() -> str:
    lines = [_USAGE]
    for group, keys in itertools.groupby(Settings.model_fields, group_of):
        lines.append(group)
        for key in keys:
            text = f"{Settings.model_fields[key].description} Default: {describe_default(key)}."
            lines += textwrap.wrap(
                text, 100, initial_indent=f"  --{key}".ljust(28), subsequent_indent=" " * 28
            )
        lines.append("")
    return "\n".join(lines)
