"""The text of `--help`. The descriptions of the settings come from their definitions."""

from __future__ import annotations

import textwrap

from exarl_lite.agents.configure import settings_class
from exarl_lite.agents.descriptions import describe_key, keys_by_section

COMMON_KEYS = {
    "What to train": ["env", "env_kwargs", "n_steps", "action_repeat", "agent", "model_type"],
    "When to stop": ["total_steps", "step_budget", "target_return", "time_limit"],
    "Starting from what you have": ["teacher", "demonstrations", "warm_start"],
    "Limits and set points": ["limits", "action_rate_limit", "set_points", "residual"],
    "Results": ["output_dir", "baseline", "eval_episodes", "seed", "seeds"],
    "Learning": ["gamma", "learning_rate", "updates_per_step", "initial_noise"],
    "Many envs, and crashes": ["envs_per_actor", "workflow", "env_restarts", "crash_penalty"],
}
_MAIN = """\
Usage: python -m driver [--config FILE] [--KEY VALUE]...
       python -m driver COMMAND ...

Without a command, the program trains an agent. Put mpiexec -n 4 in front to use 4 processes.
For example: python -m driver --agent SAC --env Pendulum-v1 --total_steps 5000

Commands (each has its own --help)
{commands}

Give a setting as a flag, or as a key in the JSON file --config (default: ./learner_cfg.json).
Flags override the file. Write a list as 64,64. Presets are defaults that come with the agent and
model_type, and the settings command shows them. With no stop rule, a run ends at the env's reward
threshold or after 500,000 steps.
"""
_AFTER_COMMON = "These are the common settings. --help all lists every one.\n"
_AFTER_ALL = "* resume cannot change this setting, though a file that it names may move.\n"
_SETTINGS = """
SETTINGS are --config and the flags of training, which python -m driver --help lists.
"""
_ENV_FLAGS = """\
  --step_budget N       Take at most N simulator steps.
  --eval_actions WAY    Act by greedy or sample (default: as the policy was saved).

The episodes are played on the run's env. Its settings can be changed with their usual flags, such
as --env_kwargs, --n_steps or --seed. A policy/ folder that was copied elsewhere needs --env,
and one that was trained with residual needs --teacher.
"""
_OWN_LAYERS = """\
If the policy has layers of your own, name their code with --custom_model or --custom_core.
"""
# Each text is the arguments, a blank line, a summary on one line, and then the details.
_COMMANDS = {
    "check": f"""SETTINGS [OPTIONS]

Test the env before training, and advise how to use your processes.
The exit status is 1 if training would fail.

  --ranks N        Plan for N MPI processes (ranks).
  --seconds S      Play at random for at most S seconds (default 10), then time the agent.
  --output FILE    Write the report here (default: check.json in output_dir).
{_SETTINGS}""",
    "resume": """RUN [--KEY VALUE]...

Continue a run from its checkpoint.
RUN is its folder, such as results/EXP000/RUN000. The number of ranks may differ from before.

Flags change the run's settings, as in --total_steps 1e6, and events.csv records each change.
Settings that the checkpoint depends on cannot change. python -m driver --help all marks them.
""",
    "evaluate": f"""[RUN] [OPTIONS]

Score a run's saved policy, or a controller, on new episodes.

  --episodes N          Play N episodes (default 20).
  --controller NAME     Score this file.py:name instead. It needs RUN, --config or --env.
  --baseline NAME       Compare with this controller (default: the run's baseline). null is none.
  --output FILE         Write each episode's score as JSON.
  --record FILE         Write every step to a new .npz file, for plot or --demonstrations.
  --video FILE          Save the first episode as .mp4 or .gif.
{_ENV_FLAGS}{_OWN_LAYERS}""",
    "robustness": f"""RUN [OPTIONS]

Score the saved policy, beside its baseline, on plants that differ from the simulator.
It changes one thing at a time. With none of the first three flags, it tries some noise, some delay
and the ends of the run's env_ranges.

  --vary NAME=A,B,C     Try these values of an argument of the env. Repeat it for other arguments.
  --noise A,B           Add noise to the readings, as a share of each one's spread in training.
  --delay A,B           Delay the readings by so many decisions.
  --episodes N          Play N episodes in each case (default 20).
  --baseline NAME       Compare with this controller (default: the run's baseline). null is none.
  --output DIR          Write robustness.json and robustness.png here (default: the run's folder).
{_ENV_FLAGS}{_OWN_LAYERS}""",
    "plot": """(RUN... | FILE.npz) [OPTIONS]

Draw learning curves, or an episode that evaluate --record wrote.
An experiment's folder stands for all its runs. Runs that differ only in their seed are drawn as
one line with its 95% interval. A run of ModelBased also gets a picture of its model's predictions.

  --y KEY          Draw return (the default), length, terminated, crashed, model or a key of info.
  --episode N      Draw this episode of the recording (default 0).
  --output FILE    Write a new .png, .svg or .pdf file (default: in the first run's Plots/).
""",
    "export": f"""RUN --format FORMAT --output PATH

Write the saved policy in a format that runs without this package.

  --format FORMAT    Use c, onnx, saved_model or keras. Fortran can call the C too.
  --output PATH      Write a new file or folder. For c, any folder without a policy.c will do.

{_OWN_LAYERS}""",
    "summary": f"""(RUN | SETTINGS)

Show a model's layers and the presets that it uses, without training.
{_SETTINGS}""",
    "explain": f"""RUN [OPTIONS]

Measure how much of the past the saved policy uses.
The policy plays while it sees only its last k steps, for k = 0, 1, 2, 4 and so on.

  --episodes N          Play N episodes for each k (default 100).
{_ENV_FLAGS}{_OWN_LAYERS}""",
    "tune": f"""SETTINGS --space FILE [OPTIONS]

Search for better settings.
Under mpiexec, each rank runs its own trials.

  --space FILE       Read the settings to search, and their ranges, from this JSON file.
  --step_budget N    Take at most N simulator steps in the whole search.
  --trials N         Try N sets of values (default 20).
  --seeds N          Train N runs for each trial (default 2).
  --fresh_seeds N    Compare the best trial with your own settings on N new seeds (default 3).
{_SETTINGS}""",
    "settings": f"""SETTINGS

Print every setting's value, and where it came from.
{_SETTINGS}""",
    "schema": """[--agent FILE.py:NAME]

Print the JSON Schema with which an editor checks a config.
With --agent, it includes that algorithm's own settings.
""",
    "include": """

Print the folder of exarl.h and exarl.f90, for a C or Fortran solver.
""",
}


def help_text(command: str, *, everything: bool) -> str:
    if command in _COMMANDS and not everything:
        return f"Usage: python -m driver {command} {_COMMANDS[command]}"
    commands = (f"  {name:12}{text.splitlines()[2]}" for name, text in _COMMANDS.items())
    lines, kind = [_MAIN.format(commands="\n".join(commands))], settings_class()
    for heading, keys in (keys_by_section() if everything else COMMON_KEYS).items():
        lines.append(heading)
        for key in keys:
            flag = f"  --{key} *" if everything and kind.model_fields[key].frozen else f"  --{key}"
            indent = " " * (29 if everything else 22)
            text = describe_key(key, kind)
            lines += textwrap.wrap(
                text, 100, initial_indent=flag.ljust(len(indent)), subsequent_indent=indent
            )
        lines.append("")
    return "\n".join([*lines, _AFTER_ALL if everything else _AFTER_COMMON])
