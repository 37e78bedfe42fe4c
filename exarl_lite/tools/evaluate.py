"""The `evaluate` command: a saved policy or a controller on its env, for a score."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from exarl_lite import paths, storage
from exarl_lite.agents.configure import configure
from exarl_lite.config import origin
from exarl_lite.config.files import RUN_FILE, find_config, read_config
from exarl_lite.config.settings import Settings
from exarl_lite.console import tell
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.guard import Guard
from exarl_lite.envs.loading import build_env, wrap_env
from exarl_lite.envs.meter import Meter
from exarl_lite.envs.opening import guard, together
from exarl_lite.envs.restarts import Restarts
from exarl_lite.errors import CodeNeededError, RunError, UsageError
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.policy import policy_files
from exarl_lite.policy.policy_files import load_network
from exarl_lite.run.assembly import lone_env_arguments
from exarl_lite.run.output.scores import info_of
from exarl_lite.seeding import Stream, derive_seed, generator, seed_global_generators
from exarl_lite.tools.recording import RecordingEnvs
from exarl_lite.tools.video import filming
from exarl_lite.workflows.players import Controller, Sampled
from exarl_lite.workflows.stepping import Episodes, Player, crashes_of, returns_of

_ENV_KEYS = (
    *("env", "env_kwargs", "env_wrappers", "convert_action_type", "action_bins"),
    *("n_steps", "eval_max_steps", "seed", "load_env_module", "load_env_path", "process_per_env"),
    *("env_restarts", "crash_penalty", "action_repeat", "actor_timeout"),
)
_PLAY_KEYS = ("step_budget", "eval_actions")  # of the command, and never the run's
_CODE_KEYS = ("custom_model", "custom_core")


class Plant(NamedTuple):
    """The env of a command, and the meter of all its copies."""

    settings: Settings  # only those of the env are the run's
    meter: Meter

    def seeds(self, episodes: int) -> list[int]:
        """None of these episodes was played during training."""
        seed_global_generators(derive_seed(self.settings.seed, Stream.GLOBAL_GENERATORS))
        return [derive_seed(self.settings.seed, Stream.SCORING, i) for i in range(episodes)]

    @contextlib.contextmanager
    def envs(
        self, count: int, network: NumpyNetwork | None, **kwargs: Any
    ) -> Iterator[list[Guard]]:
        """A step that fails ends its episode as a crash, whatever `env_restarts` is."""
        s = self.settings
        kwargs |= lone_env_arguments(s)

        def make() -> Any:
            return wrap_env(build_env(s, **kwargs), s)

        def opened(label: str) -> Guard:
            restarts = Restarts(
                make, s.env_restarts, label, tell, penalty=s.crash_penalty, scores=True
            )
            env = guard(restarts.build(), s, label, s.evaluation_cap, restarts)
            env.meter = self.meter
            return env

        with contextlib.ExitStack() as stack:
            envs = [
                stack.enter_context(contextlib.closing(opened(f"env {i}"))) for i in range(count)
            ]
            if network is not None:
                _check_spaces(network.blueprint.spec.env, envs[0])
            yield envs


def _check_spaces(trained: EnvDescription, env: Guard) -> None:
    for what, expected, given in (
        ("observations", trained.parts, tuple(env.parts)),
        ("actions", trained.actions, env.actions.spec),
    ):
        if expected != given:
            raise UsageError(f"The policy expected {what} of {expected}, but the env has {given}.")


class Trained(NamedTuple):
    """A saved policy, with what is known of its env."""

    network: NumpyNetwork
    plant: Plant
    config: dict[str, Any]  # the run's, if the policy is still in its folder
    home: Path  # the run's folder, or else the policy's

    def playing(self, player: Player, seed: int) -> Player:
        """The network or a stand-in for it, in the policy's way to act."""
        if not self.network.samples:
            return player
        return Sampled(player, self.network, generator(seed, Stream.SAMPLED_PLAY))


def _refuse_unknown(overrides: Mapping[str, Any], command: str, own_flags: Sequence[str]) -> None:
    known = (*_ENV_KEYS, *_PLAY_KEYS, *_CODE_KEYS)
    if unknown := [key for key in overrides if key not in known]:
        raise UsageError(
            f"{command} does not take --{unknown[0]}. It takes {', '.join((*own_flags, *known))}."
        )


def _plant(config: Mapping[str, Any], overrides: Mapping[str, Any], command: str) -> Plant:
    values = {key: x for key, x in config.items() if key in _ENV_KEYS}
    values |= {key: x for key, x in overrides.items() if key not in _CODE_KEYS}
    settings = configure(None, values | {"envs_per_actor": 1}).settings
    if settings.eval_actions == "auto":
        raise UsageError(f"{command} takes --eval_actions greedy or sample. auto is for training.")
    return Plant(settings, Meter(settings.step_budget))


def _horizon(folder: Path, overrides: Mapping[str, Any]) -> dict[str, int]:
    """The length of the episodes that a policy was scored on, if its env never ends."""
    notes = policy_files.load_notes(folder) if policy_files.is_whole(folder) else {}
    is_known = notes.get("horizon") and overrides.keys().isdisjoint(("n_steps", "env"))
    return {"eval_max_steps": int(notes["horizon"])} if is_known else {}


def open_trained(
    path: Path, overrides: Mapping[str, Any], command: str, own_flags: Sequence[str]
) -> Trained:
    _refuse_unknown(overrides, command, own_flags)
    folder = policy_files.find_policy(path).resolve()
    has_config = (folder.parent / RUN_FILE).is_file()
    config = read_config(folder.parent / RUN_FILE) if has_config else {}
    network = _load(folder, config, overrides)
    held = {"action_repeat": network.blueprint.spec.env.action_repeat}
    plant = _plant(config | held | _horizon(folder, overrides), overrides, command)
    if not has_config and "env" not in overrides:
        raise UsageError(f"There is no {RUN_FILE} beside {folder} to name the env. Give --env.")
    for changed in origin.changed_files(folder.parent) if "env" not in overrides else ():
        tell(origin.change_notice(changed))
    if "eval_actions" in overrides:
        network.samples = plant.settings.eval_actions == "sample"
    return Trained(network, plant, config, folder.parent if config else folder)


class Files(NamedTuple):
    """What `evaluate` is to write, by flag."""

    output: Path | None = None
    record: Path | None = None
    video: Path | None = None


class Scores(NamedTuple):
    episodes: list[Episode]
    spent: int  # simulator steps
    sampled: bool
    cut_short: str | None  # why there are fewer episodes than were asked for
    failure: BaseException | None  # to raise, once the rest has been told

    def lines(self) -> Iterator[str]:
        if returns := returns_of(self.episodes):
            yield (
                f"Mean return {fmean(returns):.6g} +- {pstdev(returns):.3g} (standard deviation) "
                f"over {len(returns)} episodes; min {min(returns):.6g}, max {max(returns):.6g}"
            )
            way = " Its actions were sampled." * self.sampled
            yield (
                f"Mean length {fmean(x.length for x in self.episodes):.4g}; "
                f"{sum(x.terminated for x in self.episodes)} terminated.{way}"
            )
        if crashes := [x.crash for x in self.episodes if x.crash is not None]:
            yield f"{len(crashes)} of {len(returns)} episodes crashed the env. The first:"
            yield f"  {crashes[0]}"
        for key, figures in info_of(self.episodes).items():
            yield f"  {key}: {figures['mean']:.4g} over steps, {figures['last']:.4g} at the end"
        if self.cut_short:
            which = "Only these" if returns else "There is no score: no"
            yield f"{which} episodes ended before {self.cut_short}."
        yield f"Spent {self.spent:,} simulator steps."


def evaluate(
    path: Path | None,
    episodes: int,
    overrides: Mapping[str, Any],
    files: Files = Files(),  # noqa: B008
    controller: str | None = None,
) -> Scores:
    """Of a run's policy, or of a `controller` on that run's env or on any."""
    own_flags = ("episodes", "controller", *Files._fields)
    if controller is None:
        assert path is not None
        trained = open_trained(path, overrides, "evaluate", own_flags)
        plant, network = trained.plant, trained.network
    else:
        _refuse_unknown(overrides, "evaluate", own_flags)
        config = {} if path is None else read_config(find_config(path))
        config |= _horizon(paths.absolute(path) / policy_files.FOLDER, overrides) if path else {}
        if "env" not in config and "env" not in overrides:
            raise UsageError(
                "evaluate --controller needs --env, or a run or config that names one."
            )
        plant, network = _plant(config, overrides, "evaluate"), None
    if files.output is not None:
        storage.check_report_place(files.output, "returns")
    if files.record is not None:
        storage.prepare_new(files.record)

    seeds, rendering = plant.seeds(episodes), {"render_mode": "rgb_array"} if files.video else {}
    user = None if controller is None else Controller(controller, "controller")
    with plant.envs(1, network, **rendering) as (env,), contextlib.ExitStack() as stack:
        envs: Any = RecordingEnvs(together([env]), env) if files.record else together([env])
        player = trained.playing(trained.network, seeds[0]) if user is None else user.on(envs)
        add_frame = files.video and stack.enter_context(filming(files.video, env))

        def watch() -> None:
            if add_frame and not filmed and not env.crash:
                add_frame()
            filmed.extend(play.finished.keys() & {0} if not filmed else ())

        filmed: list[int] = []
        play = Episodes(player, envs, seeds, one_at_a_time=True, watch=watch)
        cut_short, failure = None, None
        try:
            cut_short = None if play.play().done else "step_budget was spent"
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if not play.finished:
                raise
            cut_short, failure = "it was stopped", error
    scores = Scores(
        play.in_order(), plant.meter.steps, bool(network and network.samples), cut_short, failure
    )
    if files.record is not None and scores.episodes:
        envs.save(files.record, len(scores.episodes))
    if files.output is not None:
        storage.write_report(files.output, _as_json(scores))
    if 0 < crashes_of(scores.episodes) == len(scores.episodes) and not plant.settings.env_restarts:
        scores = scores._replace(failure=failure or RunError("every episode crashed the env."))
    return scores


def _as_json(scores: Scores) -> dict[str, Any]:
    episodes = scores.episodes
    return {
        "returns": returns_of(episodes),
        "lengths": [x.length for x in episodes],
        "terminated": [x.terminated for x in episodes],
        "crashed": [x.crash is not None for x in episodes],
        "info": info_of(episodes),
        "simulator_steps": scores.spent,
    }


def _load(folder: Path, trained: Mapping[str, Any], overrides: Mapping[str, Any]) -> NumpyNetwork:
    given = {key: overrides[key] for key in _CODE_KEYS if key in overrides}
    try:
        return load_network(folder, **given)
    except CodeNeededError:
        # The run's config names the user's model just as it names their env.
        core = str(trained.get("model_type"))
        named = {
            "custom_model": trained.get("custom_model"),
            "custom_core": core if ":" in core else None,
        }
        return load_network(folder, **named | given)
