"""How an evaluation speeds up with the number of actors, on a slow env."""

from __future__ import annotations

from benchmarks.reporting import publish, table, verdict
from benchmarks.speeds.scaling.runs import run

EVALUATORS, EPISODES, STEPS, STEP_SECONDS = 8, 16, 25, 0.02


def seconds_per_evaluation(actors: int, workflow: str) -> float:
    """From the first step of the two closing evaluations to the last, halved."""
    settings = {"agent": "A3C", "total_steps": 1, "eval_episodes": EPISODES, "n_steps": STEPS}
    env = {"seconds": STEP_SECONDS, "task": "Pendulum-v1"}
    outcome = run(actors, env, workflow=workflow, **settings)
    times = [t for envs in outcome.steps for t in max(envs)]  # of the env that began last
    assert len(times) == 2 * EPISODES * STEPS
    return (max(times) - min(times) + STEP_SECONDS) / 2


def main() -> None:
    rows = []
    for workflow in ("sync", "async"):
        one, many = (seconds_per_evaluation(actors, workflow) for actors in (1, EVALUATORS))
        rows.append((f"`{workflow}`", f"{one:.2f}", f"{many:.2f}", f"**{many / one:.2f}**"))
        print(f"{workflow}: at most 0.25 of the time on one actor: {verdict(many <= one / 4)}")
    header = "workflow", "seconds on 1 actor", f"on {EVALUATORS}", "ratio"
    publish("speed.md", "evaluation", table(header, rows))


if __name__ == "__main__":
    main()
