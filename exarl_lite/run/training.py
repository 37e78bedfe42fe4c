"""A run from the learners' side: from the actors' greeting to the last update."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite.agents.catalog import family_of
from exarl_lite.agents.protocols import Post
from exarl_lite.config.files import RUN_FILE
from exarl_lite.envs.description import EnvDescription
from exarl_lite.errors import RunError, UsageError
from exarl_lite.models.spec import ModelSpec
from exarl_lite.run import checkpoints, folder, saving, warm_start
from exarl_lite.run.assembly import Learning, make_learning
from exarl_lite.run.callbacks import Callback
from exarl_lite.run.leading import Lead
from exarl_lite.run.lock import locked
from exarl_lite.run.plans import Plan, with_stop_rule
from exarl_lite.run.progress import tell
from exarl_lite.run.step_log import StepLog
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.learner_loop import Duties, LearnerLoop
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import Hello, Setup
from exarl_lite.workflows.ranks import LEADER
from exarl_lite.workflows.referee import is_lockstep
from exarl_lite.workflows.silence import IMPORT_GRACE
from exarl_lite.workflows.team import Team
from exarl_lite.workflows.world import World


class Seat(NamedTuple):
    """What a learner needs of the process in which it runs."""

    world: World
    link: Link
    team: Team
    stopwatch: Stopwatch
    interrupted: Callable[[], bool]
    callbacks: Sequence[Callback]
    held: contextlib.ExitStack  # closed once every rank has been dismissed


def hold_folder(plan: Plan, held: contextlib.ExitStack) -> None:
    """On the leader, before anything slow: the run's folder must be to be had."""
    if plan.run_dir is None:
        folder.check_usable(plan.settings)
    else:
        held.enter_context(locked(plan.run_dir))


def learn(plan: Plan, seat: Seat) -> dict[str, Any] | None:
    """All learners run this in step. On the leader it returns the summary, with `run_dir` added."""
    leads, link, team = seat.world.rank == LEADER, seat.link, seat.team
    envs = {actor: env for own in team.gather(_greet(link)) for actor, env in own}
    if leads:
        plan = plan._replace(settings=with_stop_rule(plan.settings, envs[min(envs)]))
    spec = team.share(_plan_model(plan, envs) if leads else None)
    if plan.run_dir is not None:  # again, now that the folder is locked
        plan = plan._replace(manifest=checkpoints.read_manifest(plan.run_dir))
    for notice in plan.notices if leads else ():
        tell(notice)

    link.pulse(IMPORT_GRACE)  # the slow import comes after all the checks that can do without it
    learning = _prepare(plan, spec, seat)
    saving.level(learning.learner, team)
    link.send(link.actors, Setup(learning.blueprint))

    lead = Lead(plan, learning, _run_dir(plan, seat), seat.callbacks) if leads else None
    run_dir = Path(team.share(lead and str(lead.run_dir)))
    if not (run_dir / RUN_FILE).exists():
        raise UsageError(
            f"Rank {seat.world.rank} cannot see {run_dir}. With several learners, output_dir must "
            "be on a file system that they share."
        )
    describe = lead.manifest if lead else None
    saver = saving.Saver(run_dir, learning.learner, team, plan.manifest, describe)

    def save() -> str | None:
        link.pulse(IMPORT_GRACE)
        with seat.stopwatch.during("saving"):
            drifted, problem = saving.level(learning.learner, team), saver.save()
        link.pulse()
        if lead is not None:
            lead.on_checkpoint(problem, drifted=drifted)
        return problem

    # A first checkpoint at once, so that the run can be resumed from any moment.
    if plan.manifest is None and (problem := saver.save()) is not None:
        raise RunError(f"The first checkpoint could not be written: {problem}")
    log = StepLog(run_dir, team.replicas.position, spec.env) if plan.settings.step_log else None
    duties = Duties(save, log.write if log else lambda *_: None, seat.interrupted, seat.stopwatch)
    with contextlib.closing(log) if log else contextlib.nullcontext():
        referee = lead.make_referee(link) if lead else None
        lockstep = is_lockstep(plan.settings, link)
        loop = LearnerLoop(link, team, learning.learner, referee, duties, lockstep=lockstep)
        seat.stopwatch.restart()
        if lead is not None:
            return lead.run(loop, link, save, saver.amend)
        loop.train()
        save()
        return None


def _greet(link: Link) -> list[tuple[int, EnvDescription]]:
    envs: dict[int, EnvDescription] = {}
    while True:
        if link.failure is not None:
            raise link.failure
        if envs and envs.keys() >= set(link.actors):
            return list(envs.items())
        if (received := link.receive(0.1)) is not None:
            assert isinstance(received[1], Hello)
            envs[received[0]] = received[1].env


def _plan_model(plan: Plan, envs: dict[int, EnvDescription]) -> ModelSpec:
    stored = plan.manifest and plan.manifest.blueprint.spec
    expected = stored.env if stored else envs[min(envs)]
    for actor, env in sorted(envs.items()):
        if (env.parts, env.actions) != (expected.parts, expected.actions):
            other = "in the checkpoint" if stored else f"on rank {plan.ranks.rank_of(min(envs))}"
            raise UsageError(
                f"The env has other spaces on rank {plan.ranks.rank_of(actor)} than {other}. "
                "One model needs the same spaces everywhere."
            )
    if stored:
        return stored
    spec = family_of(plan.settings).plan_model(plan.settings, expected)
    policy = plan.settings.warm_start
    return spec if policy is None else warm_start.fitted(spec, policy)


def _prepare(plan: Plan, spec: ModelSpec, seat: Seat) -> Learning:
    post = Post(plan.ranks.actors, seat.team.replicas, seat.stopwatch)
    learning = make_learning(plan.reseeded, spec, seat.world, post)
    if plan.run_dir is not None and plan.manifest is not None:
        if learning.network is not None:
            learning.network.check_same_as(plan.manifest.blueprint)
        saving.restore(learning.learner, plan.run_dir, plan.manifest)
    elif plan.settings.warm_start is not None and learning.network is not None:
        blueprint, snapshot = warm_start.read_policy(plan.settings.warm_start)
        learning.network.check_same_as(blueprint)
        learning.learner.start_from(snapshot)
    return learning


def _run_dir(plan: Plan, seat: Seat) -> Path:
    if plan.run_dir is not None:
        return plan.run_dir
    run_dir = folder.claim(plan.settings)
    seat.held.enter_context(locked(run_dir))
    folder.check_still_free(run_dir)
    return run_dir
