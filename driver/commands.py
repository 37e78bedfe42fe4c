"""One function per command. Each imports what it needs, so that `--help` and errors are quick."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path

from driver import options
from driver.options import Flags, take_count, take_optional, take_output, take_text
from exarl_lite import paths
from exarl_lite.errors import UsageError


def train(arguments: Sequence[str]) -> None:
    from exarl_lite.config.resolve import Request
    from exarl_lite.run.api import launch

    launch(lambda: Request(*options.settings_request(arguments)))


def resume(arguments: Sequence[str]) -> None:
    from exarl_lite.config.resolve import Request
    from exarl_lite.run.api import launch

    def request() -> Request:
        run, flags = _run_and_flags("resume", arguments)
        if "config" in flags:
            raise UsageError("resume takes no --config. Give flags, or edit the run's config.json.")
        return Request(None, flags, run)

    launch(request)


def settings(arguments: Sequence[str]) -> None:
    from exarl_lite.tools import inspection

    print(inspection.settings_with_origins(*options.settings_request(arguments)))


def schema(arguments: Sequence[str]) -> None:
    from exarl_lite.tools import inspection

    words, flags = options.parse(arguments)
    agent = take_optional(flags, "agent")
    if words:
        raise UsageError(f"schema takes only --agent, but was given {words[0]!r}.")
    _refuse_others("schema", flags)
    print(inspection.schema(agent), end="")


def include(arguments: Sequence[str]) -> None:
    if arguments:
        raise UsageError(f"include takes nothing, but was given {arguments[0]!r}.")
    print(Path(paths.__file__).with_name("include"))


def plot(arguments: Sequence[str]) -> None:
    from exarl_lite.tools.plot import draw

    runs, flags = options.parse(arguments)
    output = take_output(flags)
    key = take_optional(flags, "y")
    episode = take_count(flags, "episode", 0, least=0) if "episode" in flags else None
    _refuse_others("plot", flags)
    if not runs:
        raise UsageError("plot takes the folders of runs, such as results/EXP000/RUN000.")
    for picture in draw([Path(run) for run in runs], output, key, episode):
        print(f"Wrote {paths.for_display(picture)}")


def summary(arguments: Sequence[str]) -> None:
    from exarl_lite.tools import inspection

    if options.parse(arguments)[0]:
        run, flags = _run_and_flags("summary", arguments)
        _refuse_others("summary RUN", flags)
        print(inspection.summary_of_run(run))
    else:
        print(inspection.summary_of_settings(*options.settings_request(arguments)))


def evaluate(arguments: Sequence[str]) -> None:
    from exarl_lite.tools.evaluate import Files, evaluate

    words, flags = options.parse(arguments)
    controller = take_optional(flags, "controller")
    if controller is not None and "config" in flags:
        words.append(take_text(flags, "config"))
    if len(words) > 1 or not (words or controller):
        raise UsageError(
            "evaluate takes one run's folder first, such as results/EXP000/RUN000, or --controller."
        )
    episodes = take_count(flags, "episodes", default=20)
    typed = {key: take_text(flags, key) for key in Files._fields if key in flags}
    files = Files(**{key: paths.absolute(text) for key, text in typed.items()})
    run, baseline = Path(words[0]) if words else None, _take_baseline(flags)
    scores = evaluate(run, episodes, flags, files, controller, baseline)
    print(*scores.lines, sep="\n")
    for key, path in files._asdict().items():
        if path is not None and path.exists():
            print("Video of the first episode:" if key == "video" else "Wrote", typed[key])
    if scores.failure is not None:
        raise scores.failure


def _take_baseline(flags: Flags) -> str | None:
    from exarl_lite.tools.paired_episodes import OF_THE_RUN

    baseline = take_optional(flags, "baseline") or OF_THE_RUN
    return None if baseline.lower() in ("null", "none") else baseline


def robustness(arguments: Sequence[str]) -> None:
    from exarl_lite.tools.robustness.command import robustness

    vary, rest = options.take_repeated(arguments, "vary")
    run, flags = _run_and_flags("robustness", rest)
    noise, delay = take_optional(flags, "noise"), take_optional(flags, "delay")
    episodes, baseline = take_count(flags, "episodes", default=20), _take_baseline(flags)
    lines, failure = robustness(
        run, vary, noise, delay, episodes, baseline, take_output(flags), flags
    )
    print(*lines, sep="\n")
    if failure is not None:
        raise failure


def export(arguments: Sequence[str]) -> None:
    from exarl_lite.tools.export.command import export_run

    run, flags = _run_and_flags("export", arguments)
    file_format, output = take_text(flags, "format"), Path(take_text(flags, "output"))
    custom = {key: take_text(flags, key) for key in ("custom_model", "custom_core") if key in flags}
    _refuse_others("export", flags)
    print(export_run(run, file_format, output, **custom))


def check(arguments: Sequence[str]) -> int:
    from exarl_lite.tools.check.command import check

    words, flags = options.parse(arguments)
    ranks = take_count(flags, "ranks", 1) if "ranks" in flags else None
    seconds = take_count(flags, "seconds", default=10)
    output = take_output(flags)
    typed = options.as_words(flags)
    return 0 if check(*options.request_from(words, flags), typed, ranks, seconds, output) else 1


def explain(arguments: Sequence[str]) -> None:
    from exarl_lite.tools.explain.command import explain

    run, flags = _run_and_flags("explain", arguments)
    episodes = take_count(flags, "episodes", default=100, least=2)
    report, failure = explain(run, episodes, flags)
    print(report)
    if failure is not None:
        raise failure


def tune(arguments: Sequence[str]) -> None:
    from exarl_lite.run.process import this_process

    with this_process() as place:
        if importlib.util.find_spec("optuna") is None:
            raise UsageError('tune needs the tune extra: pip install ".[tune]".')
        from exarl_lite.tools.tune.command import tune
        from exarl_lite.tools.tune.search import Search

        def request() -> Search:
            words, flags = options.parse(arguments)
            space = Path(take_text(flags, "space"))
            defaults = {"trials": 20, "seeds": 2, "fresh_seeds": 3}
            counts = [take_count(flags, key, default) for key, default in defaults.items()]
            return Search(*options.request_from(words, flags), space, *counts)

        tune(request, *place)


_COMMANDS: dict[str, Callable[[Sequence[str]], int | None]] = {
    command.__name__: command
    for command in (
        *(resume, summary, evaluate, robustness, export, plot, check, explain, tune),
        *(settings, schema, include),
    )
}
ON_EVERY_RANK = ("resume", "tune")  # under a launcher, rank 0 alone runs the others


def named(name: str) -> Callable[[Sequence[str]], int | None]:
    """A command returns its exit status, or None for 0."""
    if name not in _COMMANDS:
        raise UsageError(
            f"Unknown command {name!r}. Use {', '.join(_COMMANDS)}, or flags to train."
        )
    return _COMMANDS[name]


def _run_and_flags(command: str, arguments: Sequence[str]) -> tuple[Path, Flags]:
    words, flags = options.parse(arguments)
    if len(words) != 1:
        raise UsageError(f"{command} takes one run's folder first, such as results/EXP000/RUN000.")
    return Path(words[0]).expanduser(), flags


def _refuse_others(command: str, flags: Flags) -> None:
    if flags:
        raise UsageError(f"{command} does not take --{next(iter(flags))}. See --help.")
