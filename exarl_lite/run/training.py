"""A run from the learner's side: from the actors' greeting to the summary."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from exarl_lite.agents.catalog import family_of
from exarl_lite.config.settings import Settings
from exarl_lite.envs.description import EnvDescription
from exarl_lite.errors import UsageError
from exarl_lite.models import layout, policy_files
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.startup import start_keras
from exarl_lite.run import folder
from exarl_lite.run.assembly import make_learner, make_network
from exarl_lite.run.progress import Display, tell
from exarl_lite.run.recorder import Recorder
from exarl_lite.workflows.learner_loop import LearnerLoop
from exarl_lite.workflows.links import Link, rank_of
from exarl_lite.workflows.messages import Hello, Setup
from exarl_lite.workflows.world import World

if TYPE_CHECKING:
    from exarl_lite.models.keras_network import KerasNetwork

_DEFAULT_TOTAL_STEPS = 500_000


def lead(
    settings: Settings,
    notices: Sequence[str],
    world: World,
    link: Link,
    interrupted: Callable[[], bool],
) -> dict[str, Any]:
    """Returns the summary, with `run_dir` added."""
    folder.check_writable(Path(settings.output_dir))
    env = _greet(link)
    settings = with_stop_rule(settings, env)
    spec = family_of(settings.agent).plan_model(settings, env)
    for notice in notices:
        tell(notice)

    start_keras(world.threads)  # the slow import comes after all the checks that can do without it
    network = make_network(settings, spec)
    learner = make_learner(settings, network, link.actors)
    link.send(range(link.actors), Setup(network.blueprint))

    run_dir = folder.create(settings, network.blueprint)
    save = functools.partial(save_policy, run_dir / policy_files.FOLDER, network)
    reason = "error"
    returns: tuple[float, ...] = ()
    with Display(settings, world, run_dir) as display:
        recorder = Recorder(run_dir, learner.take_metrics, save, display)
        loop = LearnerLoop(settings, link, learner, recorder, interrupted)
        try:
            stopped_by = loop.train()
            returns = loop.choose_policy(evaluate=stopped_by != "signal")
            reason = stopped_by
        finally:
            # After a failure, keep what can be kept without hiding its cause.
            with contextlib.suppress(OSError) if reason == "error" else contextlib.nullcontext():
                if loop.best is None and np.isfinite(loop.latest.snapshot.weights).all():
                    save(loop.latest.snapshot)
                recorder.close(loop.counters)
                summary = _summary(loop, reason, returns, world)
                folder.finish(run_dir, settings, summary)
    if not learner.updates:
        tell(
            f"The run ended after {loop.counters.env_steps:,} env steps, before learning began, so "
            "its policy is untrained. Run for longer."
        )
    display.conclude(summary)
    return {"run_dir": str(run_dir), **summary}


def with_stop_rule(settings: Settings, env: EnvDescription) -> Settings:
    s = settings
    if any(
        rule is not None for rule in (s.n_episodes, s.total_steps, s.target_return, s.time_limit)
    ):
        return settings
    target = env.reward_threshold if s.eval_episodes else None
    return settings.model_copy(
        update={"total_steps": _DEFAULT_TOTAL_STEPS, "target_return": target}
    )


def _greet(link: Link) -> EnvDescription:
    envs = {}
    for _ in range(link.actors):
        actor, report = link.receive()
        assert isinstance(report, Hello)
        envs[actor] = report.env
    for actor, env in envs.items():
        if (env.parts, env.actions) != (envs[0].parts, envs[0].actions):
            raise UsageError(
                f"The env has other spaces on rank {rank_of(actor)} than on rank {rank_of(0)}. "
                "One model needs the same spaces everywhere."
            )
    return envs[0]


def save_policy(path: Path, network: KerasNetwork, snapshot: Snapshot) -> None:
    from exarl_lite.models.custom_blocks import save_block

    path.mkdir(exist_ok=True)
    for name, model in network.custom.items():
        weights = layout.views(network.blueprint.weights, snapshot.weights)
        save_block(model, weights, policy_files.block_file(path, name))
    policy_files.save_policy(path, network.blueprint, snapshot)


def _summary(
    loop: LearnerLoop, reason: str, returns: Sequence[float], world: World
) -> dict[str, Any]:
    counters, kept = loop.counters, loop.best or loop.latest
    return {
        "env_steps": counters.env_steps,
        "episodes": counters.episodes,
        "updates": counters.updates,
        "seconds": counters.seconds,
        "steps_per_second": counters.env_steps / counters.seconds if counters.seconds else 0.0,
        "eval_return": statistics.fmean(returns) if returns else None,
        "eval_return_std": statistics.pstdev(returns) if returns else None,
        "policy_env_steps": kept.env_steps,
        "policy_seconds": kept.seconds,
        "stop_reason": reason,
        "world_size": world.size,
    }
