"""A run from the learners' side: from the actors' first message to the last update."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite.agents.configure import fitted_to_env
from exarl_lite.agents.offline.logs import read_alone
from exarl_lite.agents.planning import plan_models
from exarl_lite.agents.schedule import schedule_of
from exarl_lite.agents.teaching.demonstrations import read_demonstrations
from exarl_lite.config.files import RUN_FILE
from exarl_lite.config.settings import EnvLayout
from exarl_lite.console import tell
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.spaces import about_bounds
from exarl_lite.errors import RunError, UsageError
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models.combinations import about_combinations
from exarl_lite.models.spec import ModelSpec
from exarl_lite.policy import policy_files
from exarl_lite.run import checkpoints, warm_start
from exarl_lite.run.assembly import Learning, dry_run, make_learning
from exarl_lite.run.journal import RunJournal
from exarl_lite.run.leader import Leader
from exarl_lite.run.output import folder
from exarl_lite.run.output.callbacks import Callback
from exarl_lite.run.output.folder import RunFolder
from exarl_lite.run.output.step_log import StepLog
from exarl_lite.run.plan import Plan, read_manifest, with_stop_rule
from exarl_lite.trajectory import Array
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.coordination.coordinator import is_lockstep
from exarl_lite.workflows.heartbeat import IMPORT_GRACE
from exarl_lite.workflows.learner_loop import LearnerLoop
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import Hello, Setup
from exarl_lite.workflows.mpi.learner_group import LearnerGroup
from exarl_lite.workflows.ranks import LEADER
from exarl_lite.workflows.watchdog import Watchdog


def learn(
    plan: Plan,
    link: Link,
    group: LearnerGroup,
    callbacks: Sequence[Callback],
    context: Context,
    run_folder: RunFolder | None,  # only the leader of a resumed run has one yet
) -> dict[str, Any]:
    """All learners call this together. The leader alone gets the summary, with `run_dir` added."""
    leads, monitor = context.world.rank == LEADER, context.monitor
    hellos = dict(sorted(pair for own in group.gather(_receive_hellos(link)) for pair in own))
    specs, layout = None, group.broadcast(_common_layout(plan, hellos) if leads else None)
    plan = plan._replace(settings=fitted_to_env(plan.settings, plan.chosen, layout))
    if leads:
        first = next(iter(hellos.values()))
        plan = plan._replace(settings=with_stop_rule(plan.settings, first.env))
        specs = _plan_models(plan, hellos)
        for notice in (*plan.notices, *first.notices):
            tell(notice)
    specs = group.broadcast(specs)
    if plan.run_dir is not None:  # again, now that the folder is locked
        plan = plan._replace(manifest=read_manifest(plan.run_dir))

    monitor.heartbeat(IMPORT_GRACE)  # Keras is slow to import, so the checks above come first
    given = [np.concatenate(x) for x in zip(*(x.seen for x in hellos.values()), strict=True)]
    learning = _prepare(plan, specs, given, group.replicas, context)
    context.resources.callback(learning.learner.close)
    checkpoints.broadcast_weights(learning.learner, group)
    monitor.heartbeat(IMPORT_GRACE)
    dry_run(learning)
    link.send(link.actors, Setup(learning.blueprint))

    leader = None
    if leads:
        hello = first._replace(
            baseline_is_clipped=any(x.baseline_is_clipped for x in hellos.values())
        )
        leader = Leader(plan, hello, learning, run_folder or _new_folder(plan, context), callbacks)
    run_dir = Path(group.broadcast(leader and str(leader.run_folder.path)))
    if not (run_dir / RUN_FILE).exists():
        raise UsageError(
            f"Rank {context.world.rank} cannot see {run_dir}. With several learners, output_dir "
            "must be on a file system that they share."
        )
    describe = leader.manifest if leader else None
    saver = checkpoints.Saver(learning.learner, group, plan.manifest, describe)

    def save() -> str | None:
        nonlocal run_dir
        monitor.heartbeat(IMPORT_GRACE)
        with context.stopwatch.during("saving"):
            if leader is not None:
                leader.ensure_folder()
            run_dir = Path(group.broadcast(leader and str(leader.run_folder.path)))
            if log is not None:
                log.follow(run_dir)
            drifted = checkpoints.broadcast_weights(learning.learner, group)
            problem = saver.save(run_dir)
        monitor.heartbeat()
        if leader is not None:
            leader.on_checkpoint(problem, drifted=drifted)
        return problem

    def folder_now() -> Path:
        return leader.run_folder.path if leader else run_dir

    journal = RunJournal(plan, link, group, folder_now, leader.recovery if leader else None)

    # A first checkpoint at once, so that the run can be resumed from any moment.
    if plan.manifest is None and (problem := saver.save(run_dir)) is not None:
        raise RunError(f"The first checkpoint could not be written: {problem}")
    with contextlib.ExitStack() as stack:
        log, coordinator = None, None
        if plan.settings.step_log:
            log = StepLog(run_dir, group.replicas.position, learning.blueprint.spec.env)
            stack.callback(log.close)
        if leader is not None:
            coordinator = stack.enter_context(contextlib.closing(leader)).open(link, monitor, saver)
        loop = LearnerLoop(
            link,
            group,
            learning.learner,
            coordinator,
            context,
            save=lambda: journal.on_checkpoint(is_saved=save() is None),
            log_rollout=log.add if log else lambda *_: None,
            lockstep=is_lockstep(plan.settings, link),
            fresh_rollouts=not schedule_of(plan.settings).replays,
        )
        context.stopwatch.restart()
        if leader is None:
            journal.train(loop, save)
            save()
            return {}
        if isinstance(monitor, Watchdog):
            monitor.emergency_save = functools.partial(leader.emergency_save, save=save)
            stack.callback(setattr, monitor, "emergency_save", None)
        return leader.run(loop, link, journal, save)


def _receive_hellos(link: Link) -> list[tuple[int, Hello]]:
    hellos: dict[int, Hello] = {}
    while True:
        if link.failure is not None:
            raise link.failure
        if hellos and hellos.keys() >= set(link.actors):
            return list(hellos.items())
        if (received := link.receive(0.1)) is not None:
            assert isinstance(received[1], Hello)
            hellos[received[0]] = received[1]


def _common_layout(plan: Plan, hellos: dict[int, Hello]) -> EnvLayout:
    (first, expected), *others = ((plan.ranks.rank_of(x), y.layout) for x, y in hellos.items())
    for rank, layout in others:
        if layout != expected:
            raise UsageError(
                f"The env has {layout.rows} copies or agents on rank {rank}, but {expected.rows} "
                f"on rank {first}. It must be the same on every rank."
            )
    return expected


def _plan_models(plan: Plan, hellos: dict[int, Hello]) -> dict[str, ModelSpec]:
    stored = plan.manifest and plan.manifest.blueprint.spec
    first = min(hellos)
    expected = (stored or hellos[first]).env
    for actor, hello in hellos.items():
        if not expected.has_spaces_of(hello.env):
            if plan.manifest is not None and plan.manifest.settings["env"] is None:
                raise UsageError(
                    f"The run has learned from logs with {_sizes(expected)}, but now has "
                    f"{_sizes(hello.env)}. resume cannot change them, and an env must have each as "
                    "one flat Box. A new run can take the logs as demonstrations."
                )
            other = "in the checkpoint" if stored else f"on rank {plan.ranks.rank_of(first)}"
            raise UsageError(
                f"The env has other spaces on rank {plan.ranks.rank_of(actor)} than {other}. "
                "One model needs the same spaces everywhere."
            )
    s, actors = plan.settings, plan.ranks.actors
    if plan.manifest is None:
        specs = warm_start.plan_new_models(s, expected, actors)
    else:
        specs = _as_stored(plan_models(s, expected, actors, stored), plan.manifest)
    actions = next(iter(specs.values())).env.actions
    many = about_combinations(actions) if s.learns and s.joint_actions else ()
    for notice in (*about_bounds(actions), *many):
        tell(notice)
    return specs


def _sizes(env: EnvDescription) -> str:
    shapes = " and ".join(str(part.shape) for part in env.own_parts)
    bounds = [list(x) for x in zip(env.actions.low, env.actions.high, strict=True)]
    return f"observations of shape {shapes}, and actions of shape {env.actions.shape} in {bounds}"


def _as_stored(specs: dict[str, ModelSpec], manifest: checkpoints.Manifest) -> dict[str, ModelSpec]:
    blueprints = {next(iter(specs)): manifest.blueprint} | manifest.other_networks
    stored = {name: blueprint.spec for name, blueprint in blueprints.items()}
    before, now = (_outline(x) for x in (stored, specs))
    for name in (*before, *now):
        if before.get(name) != now.get(name):
            raise UsageError(
                f"The agent's {name} is {now.get(name, 'absent')}, but in the checkpoint it is "
                f"{before.get(name, 'absent')}. resume cannot change that, by a setting or in the "
                "agent's code. Start a new run."
            )
    return stored


def _outline(specs: dict[str, ModelSpec]) -> dict[str, object]:
    """The parts of the networks that the algorithm decides."""
    outline: dict[str, object] = {}
    for name, spec in specs.items():
        for head, layers in spec.heads.items():
            widths = [x.options["units"] for x in layers if x.kind == "dense" and x.name != head]
            after = f" after {widths}" if widths else ""
            outline[f"head {head} of {name}"] = f"{spec.head_shape(head)}{after}"
        for field in ("acting", "takes_action", "value_rescaling"):
            outline[f"{field} of {name}"] = getattr(spec, field)
    return outline


def _prepare(
    plan: Plan,
    specs: dict[str, ModelSpec],
    given: Sequence[Array],
    replicas: Replicas,
    context: Context,
) -> Learning:
    """`given` has the env's first observations, if there are demonstrations to check by them."""
    env, leads = next(iter(specs.values())).env, context.world.rank == LEADER
    s, say = plan.settings, tell if leads else lambda _: None
    logs = read_alone(s, env, say) if s.env is None else None
    recorded = logs.recorded if logs else read_demonstrations(s, env, say, given)
    learning = make_learning(plan.as_run, specs, replicas, context, recorded, logs)
    if plan.run_dir is not None and plan.manifest is not None:
        if learning.network is not None:
            learning.network.check_same_as(plan.manifest.blueprint)
        for name, network in learning.others.items():
            network.check_same_as(plan.manifest.other_networks[name])
        stored = learning.learner, plan.run_dir, plan.manifest
        if (
            s.env is not None
            and plan.manifest.settings["env"] is None
            and _saved_a_copy(plan.run_dir)
        ):
            from exarl_lite.agents.offline.phases import back_to_the_copy  # it imports Keras

            checkpoints.restore(*stored, back_to_the_copy)
        else:
            checkpoints.restore(*stored)
    elif plan.settings.warm_start is not None and learning.network is not None:
        blueprint, snapshot = warm_start.read_policy(plan.settings.warm_start)
        learning.network.check_same_as(blueprint)
        spec = learning.blueprint.spec
        learning.learner.start_from(warm_start.snapshot_for(spec, blueprint.spec, snapshot))
    return learning


def _saved_a_copy(run_dir: Path) -> bool:
    """Whether a run from logs alone has rejected the policy that it trained."""
    policy = run_dir / policy_files.FOLDER
    return policy_files.is_whole(policy) and bool(policy_files.load_notes(policy).get("imitates"))


def _new_folder(plan: Plan, context: Context) -> RunFolder:
    run_folder = context.resources.enter_context(RunFolder(folder.create(plan.settings)))
    folder.check_free(run_folder.path)
    return run_folder
