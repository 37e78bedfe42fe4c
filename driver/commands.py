"""One function per command. Each imports what it needs, so that `--help` and errors are quick."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from driver import options
from exarl_lite.errors import UsageError

_DEFAULT_EPISODES = 20


def train(arguments: Sequence[str]) -> None:
    from exarl_lite.run.launch import launch

    launch(lambda: options.settings_request(arguments))


def summary(arguments: Sequence[str]) -> None:
    from exarl_lite.run import inspection

    if options.parse(arguments)[0]:
        run, flags = _run_and_flags("summary", arguments)
        _refuse_others("summary RUN", flags)
        print(inspection.summary_of_run(run))
    else:
        print(inspection.summary_of_settings(*options.settings_request(arguments)))


def evaluate(arguments: Sequence[str]) -> None:
    from exarl_lite.run.scoring import score_run

    run, flags = _run_and_flags("evaluate", arguments)
    episodes = options.text_of(flags, "episodes") if "episodes" in flags else str(_DEFAULT_EPISODES)
    if not episodes.isdecimal() or int(episodes) < 1:
        raise UsageError(f"--episodes cannot be {episodes!r}: expected a whole number from 1.")
    video = Path(options.text_of(flags, "video")) if "video" in flags else None
    returns = score_run(run, int(episodes), video, flags)
    print(
        f"Mean return {statistics.fmean(returns):.6g} +- {statistics.pstdev(returns):.3g} "
        f"(standard deviation) over {len(returns)} episodes; "
        f"min {min(returns):.6g}, max {max(returns):.6g}"
    )
    if video is not None:
        print(f"Video of the first episode: {video}")


def export(arguments: Sequence[str]) -> None:
    from exarl_lite.run.exporting import export_run

    run, flags = _run_and_flags("export", arguments)
    file_format, output = options.text_of(flags, "format"), Path(options.text_of(flags, "output"))
    custom = {
        key: options.text_of(flags, key) for key in ("custom_model", "custom_core") if key in flags
    }
    _refuse_others("export", flags)
    print(export_run(run, file_format, output, **custom))


_COMMANDS = {"summary": summary, "evaluate": evaluate, "export": export}


def named(name: str) -> Callable[[Sequence[str]], None]:
    if name not in _COMMANDS:
        raise UsageError(
            f"Unknown command {name!r}. Use {', '.join(_COMMANDS)}, or flags to train."
        )
    return _COMMANDS[name]


def _run_and_flags(command: str, arguments: Sequence[str]) -> tuple[Path, dict[str, str | bool]]:
    words, flags = options.parse(arguments)
    if len(words) != 1:
        raise UsageError(f"{command} takes one run's folder first, such as results/EXP000/RUN000.")
    return Path(words[0]).expanduser(), flags


def _refuse_others(command: str, flags: dict[str, str | bool]) -> None:
    if flags:
        raise UsageError(f"{command} does not take --{next(iter(flags))}. See --help.")
