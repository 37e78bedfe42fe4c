"""`--help`, made from the definition of the settings."""

from __future__ import annotations

import textwrap

from exarl_lite.agents.configure import describe_key, keys_by_section

_USAGE = """\
Usage: python -m driver [--config FILE_OR_FOLDER] [--KEY VALUE]...    train
       mpiexec -n 4 python -m driver ...                              train on 4 ranks
       python -m driver COMMAND ...

Commands (OPTIONS are --config and the settings below)
  resume RUN [--KEY VALUE]...         go on from the checkpoint, on any number of ranks
  summary (RUN | OPTIONS)             show the whole model
  evaluate RUN [--episodes N] [--video FILE.mp4]
  export RUN --format onnx|saved_model|keras --output PATH
  plot RUN... [--output FILE.png]     learning curves, with a band across seeds
  check OPTIONS [--ranks N] [--seconds S] [--output FILE.json]
                                      try the env, and propose a layout of ranks
  explain RUN [--episodes N]          how much of the past the policy uses
  tune OPTIONS --space FILE [--trials N] [--seeds N] [--fresh_seeds N]
  settings OPTIONS                    every setting's value, and where it came from
  schema [--agent FILE.py:NAME]       the settings' JSON Schema, for editors

Later wins: the agent's defaults, the config (--config, else ./learner_cfg.json), the flags.
With no stop rule, a run ends at the env's reward threshold or at 500,000 steps.
Write a list as 64,64 and an empty one as [].
"""


def help_text() -> str:
    lines = [_USAGE]
    for group, keys in keys_by_section().items():
        lines.append(group)
        for key in keys:
            text = describe_key(key)
            lines += textwrap.wrap(
                text, 100, initial_indent=f"  --{key}".ljust(28), subsequent_indent=" " * 28
            )
        lines.append("")
    return "\n".join(lines)
