"""Whole runs with many actors on a slow env, beside the rate at which no actor ever waits."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from benchmarks.reporting import publish, table, verdict
from benchmarks.speeds.scaling.runs import run
from exarl_lite.agents.configure import configure
from exarl_lite.agents.schedule import schedule_of

ACTORS, SECONDS, STEP_SECONDS = 127, 600, 0.05
ENV = {"seconds": STEP_SECONDS, "task": "Pendulum-v1"}
AGENTS = {"A3C": {}, "SAC": {"updates_per_step": 0.04}}
_STEPS_ALONE = {"A3C": 160, "SAC": 2000}  # in which one actor gets to its first update


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=SECONDS, help="of training")
    seconds, rows = parser.parse_args(arguments).seconds, []
    for agent, own in AGENTS.items():
        settings = {"agent": agent, "workflow": "async", **own}
        one = run(1, ENV, total_steps=_STEPS_ALONE[agent], eval_episodes=0, **settings)
        assert one.first_update
        many = run(ACTORS, ENV, total_steps=int(seconds * ACTORS / STEP_SECONDS), **settings)
        times, (learner, *actors) = many.times, many.summary["ranks"]
        assert len(times) == many.summary["simulator_steps"]
        assert many.first_update
        lasted, trained = max(times) + STEP_SECONDS, many.summary["seconds"]
        share = len(times) * STEP_SECONDS / (ACTORS * lasted)
        in_training = sum(t < trained for t in times) * STEP_SECONDS / (ACTORS * trained)
        memory = max(rank["peak_memory_mb"] for rank in actors)
        per_rollout = 1000 * learner["seconds"]["sending"] * _rollout(agent) / len(times)
        print(
            f"{agent}: 90% of linear: {verdict(share >= 0.9)}; the first update at most twice as "
            f"late: {verdict(many.first_update <= 2 * one.first_update)}; at most 80 MB an actor: "
            f"{verdict(memory <= 80)}. The learner's seconds: {learner['seconds']}"
        )
        rows.append(
            (
                agent,
                f"{len(times):,} in {lasted:.0f} s",
                f"**{share:.1%}**",
                f"{in_training:.1%}",
                f"{many.first_update:.1f} / {one.first_update:.1f}",
                f"{memory:.0f} / {many.own_memory:.0f}",
                f"{1000 * learner['seconds']['learning'] / many.summary['updates']:.2f}",
                f"{per_rollout:.2f}",
            )
        )
        print(*rows[-1], sep=" | ", flush=True)
    header = (
        *("agent", "simulator steps", "of linear", "until training ends"),
        *(f"first update, s: {ACTORS} actors / 1", "largest actor, MB: resident / its share"),
        *("an update, ms", "a rollout's messages, ms"),
    )
    publish("speed.md", "scaling", table(header, rows))


def _rollout(agent: str) -> int:
    settings = configure(None, {"agent": agent, "envs_per_actor": 1, **AGENTS[agent]}).settings
    return schedule_of(settings).rollout_length


if __name__ == "__main__":
    main(sys.argv[1:])
