"""`check` for a run that has no env: whether its logs can be read, and what they can show."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from exarl_lite import paths, storage
from exarl_lite.agents.offline.excitation import as_figures, shortcomings
from exarl_lite.agents.offline.logs import read_alone
from exarl_lite.agents.offline.no_simulator import describe_logs
from exarl_lite.agents.planning import plan_models
from exarl_lite.config.settings import Settings
from exarl_lite.console import program, tell
from exarl_lite.run.output.display import title
from exarl_lite.run.output.scores import counted
from exarl_lite.tools.check.findings import warning
from exarl_lite.tools.check.report import finding_lines
from exarl_lite.workflows.coordination import early_ends

_NO_GAIN = "Until then, training can only copy the logged controller."


def check_logs(settings: Settings, words: Sequence[str], path: Path) -> None:
    """A log that training would refuse raises the same error here."""
    env = describe_logs(settings)
    plan_models(settings, env)
    recorded, excitation = read_alone(settings, env, tell)
    lacking = list(shortcomings(excitation))
    found = [warning("no_excitation", " ".join([*lacking, _NO_GAIN]))] if lacking else []
    steps = recorded.reward, recorded.terminated, recorded.ended
    if pays := early_ends.from_log(*steps, settings.discounts[0]):
        found.append(warning("early_end_pays", pays))
    command = " ".join([program(), *map(shlex.quote, words)])
    content = {"ok": True, "ranks": 1, "steps_tried": 0, "simulator_steps": 0, "findings": found}
    content |= {"log_steps": len(recorded.action), "log_excitation": as_figures(excitation)}
    storage.write_report(path, storage.as_json(content | {"command": command}))
    count, episodes = len(recorded.action), int(recorded.ended.sum())
    lines = [f"{title(dict(settings))}: {counted(count, 'step')}, {counted(episodes, 'episode')}"]
    lines += [
        f"  {x.name} moves freely in {x.steps:,} steps, by {x.size:.1%} of its range, and the "
        "readings show its effect."
        for x in excitation
        if x.is_enough
    ]
    lines += finding_lines(found) or ["  Nothing is wrong."]
    print(*lines, f"Run it:  {command}", f"Wrote {paths.for_display(path)}", sep="\n", flush=True)
