"""`--help`, made from the definition of the settings."""

from __future__ import annotations

import textwrap

from exarl_lite.agents.descriptions import describe_key, keys_by_section

_USAGE = """\
Usage: python -m driver [--config FILE_OR_FOLDER] [--KEY VALUE]...    train
       mpiexec -n 4 python -m driver ...                              train on 4 ranks
       python -m driver COMMAND ...

Commands, each with a --help of its own (OPTIONS are --config and the settings below)
  resume RUN [--KEY VALUE]...         go on from the checkpoint, on any number of ranks
  summary (RUN | OPTIONS)             show the whole model
  evaluate (RUN | --controller FILE.py:NAME --env ENV) [--baseline FILE.py:NAME]
           [--episodes N] [--output FILE.json] [--record FILE.npz] [--video FILE.mp4]
  export RUN --format c|onnx|saved_model|keras --output PATH
  plot (RUN... | FILE.npz) [--y KEY]  learning curves with intervals, or a recorded episode
  check OPTIONS [--ranks N] [--seconds S] [--output FILE.json]
                                      try the env, and propose a layout of ranks
  explain RUN [--episodes N]          how much of the past the policy uses
  tune OPTIONS --space FILE [--trials N] [--seeds N] [--fresh_seeds N]
  settings OPTIONS                    every setting's value, and where it came from
  schema [--agent FILE.py:NAME]       the settings' JSON Schema, for editors
  include                             the folder of exarl.h and exarl.f90, for a solver

Later wins: the agent's defaults, the config (--config, else ./learner_cfg.json), the flags.
With no stop rule, a run ends at the env's reward threshold or at 500,000 steps.
Write a list as 64,64 and an empty one as [].
"""


_ENV_FLAGS = """
The env is the run's. These change it: --env, --env_kwargs, --env_wrappers, --n_steps,
--eval_max_steps, --seed, --env_restarts, --crash_penalty, --load_env_module and --load_env_path.
A copied policy/ needs --env. --step_budget caps this command's simulator steps.
--eval_actions greedy or sample overrides the policy's way to act.
--custom_model and --custom_core name the code of a policy with layers of your own.
"""
_OPTIONS = """
OPTIONS are --config and the settings, which python -m driver --help lists.
"""
_COMMANDS = {
    "resume": """RUN [--KEY VALUE]...

Goes on from the run's checkpoint, in its folder, on any number of ranks.

Flags change its settings, as in --total_steps 1e6, and each change is noted in events.csv. Those
that the checkpoint depends on, such as the model, are refused. python -m driver --help lists them.
""",
    "summary": """(RUN | OPTIONS)

Shows the model of a run, or the one that these settings would give. It trains nothing.
"""
    + _OPTIONS,
    "evaluate": """[RUN] [--controller FILE.py:NAME] [--episodes N] ...

Plays fresh episodes of the saved policy or of a controller, and prints their scores and cost.

  --controller NAME    in place of the policy; without RUN or --config it needs --env
  --baseline NAME      a controller to compare with, on the same episodes; for a policy, its run's
                       baseline by default; null for none
  --episodes N         how many; 20 by default
  --output FILE        each episode's figures, as JSON
  --record FILE        every step, as a new .npz file, which plot draws
  --video FILE         the first episode, as .mp4 or .gif
"""
    + _ENV_FLAGS,
    "export": """RUN --format FORMAT --output PATH

Writes one step of the policy in a format that runs without this package.

  --format FORMAT    c, which Fortran can call too; onnx, saved_model or keras
  --output PATH      a new file or folder; for c, any folder without a policy.c
  --custom_model, --custom_core    the code of a policy with layers of your own
""",
    "plot": """(RUN... | FILE.npz) [--y KEY] [--episode N] [--output FILE]

Draws learning curves. Runs that differ only in seed make one line, in its 95% interval. An
experiment's folder stands for all its runs. Given a file of evaluate --record, it draws an episode.

  --y KEY          return (the default), length, terminated, crashed, or a key of the env's info
  --episode N      of a recording; 0 by default
  --output FILE    a new .png, .svg or .pdf; by default it goes in the first run's Plots/
""",
    "check": """OPTIONS [--ranks N] [--seconds S] [--output FILE]

Tries the env, times it with the agent, and proposes a layout.
The status is 1 if training would fail.

  --ranks N        how many ranks to plan for
  --seconds S      of random play, at most; 10 by default. Compiling the agent comes on top
  --output FILE    the report as JSON; by default check.json in output_dir
"""
    + _OPTIONS,
    "explain": """RUN [--episodes N]

Finds how much of the past the saved policy uses, by hiding all but its last k steps.

  --episodes N    for each k; 100 by default
"""
    + _ENV_FLAGS,
    "tune": """OPTIONS --space FILE [--trials N] [--seeds N] [--fresh_seeds N]

Searches for better settings. Under mpiexec, each rank runs trials of its own.

  --space FILE       the settings to search, as JSON
  --step_budget N    caps the simulator steps of the whole search
  --trials N         20 by default
  --seeds N          per trial; 2 by default
  --fresh_seeds N    on which the best and the start are compared; 3 by default
"""
    + _OPTIONS,
    "settings": """OPTIONS

Prints every setting's value, and where it came from.
"""
    + _OPTIONS,
    "include": """

Prints the folder of exarl.h and exarl.f90, with which a solver in C, C++ or Fortran is built.
""",
    "schema": """[--agent FILE.py:NAME]

Prints the settings' JSON Schema, for editors. With --agent, it has that algorithm's own too.
""",
}


def help_text(command: str = "") -> str:
    if command in _COMMANDS:
        return f"Usage: python -m driver {command} {_COMMANDS[command]}"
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
