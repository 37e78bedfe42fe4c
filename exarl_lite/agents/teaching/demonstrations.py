"""Recorded episodes, from a plant's logs, a file of arrays or Minari: read and checked."""

from __future__ import annotations

import contextlib
import functools
import operator
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import paths, storage
from exarl_lite.agents.schedule import schedule_of
from exarl_lite.agents.settings import agent_settings
from exarl_lite.agents.teaching import plausibility
from exarl_lite.agents.teaching.log_table import table_of_log
from exarl_lite.agents.teaching.recorded import Recorded, check_room, with_inputs
from exarl_lite.agents.teaching.table import DURATION, FLAGS, INFO, BadDataError, Table
from exarl_lite.config.default_env import naming_default_env
from exarl_lite.config.settings import Settings
from exarl_lite.envs import info
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.envs.description import EnvDescription
from exarl_lite.errors import UsageError
from exarl_lite.learning.replicas import ALONE
from exarl_lite.logs.reading import forget_logs, is_log, read_logs
from exarl_lite.trajectory import Array

FOR_PLOTS = "plot/"  # the prefix of a recording's arrays that only `plot` reads
_NAMES = ("reward", "episode", "action_mask", "observation.action_mask", *FLAGS)


def read_demonstrations(
    settings: Settings,
    env: EnvDescription,
    tell: Callable[[str], object] = lambda _: None,
    given: Sequence[Array] = (),
) -> Recorded | None:
    """`given` has some of the env's observations, by part, including ones that begin episodes."""
    if not (sources := settings.demonstration_sources):
        return None
    control, env = env.control, env.without_control()
    pieces: dict[str, Recorded] = {}  # by the name of their files
    unused: list[str] = []
    if logs := [x for x in sources if is_log(x)]:
        with _naming(settings, name := plausibility.name_of_files(logs)):
            pieces[name] = _from_logs(settings, env, tell, given)
    for source in dict.fromkeys(x for x in sources if not is_log(x)):
        with _naming(settings, name := plausibility.name_of_files([source])):
            pieces[name], own_unused = _from_arrays(source, settings, env, tell, given)
        unused += [x for x in own_unused if x not in unused]
    recorded = _joined(pieces)
    if unused or not recorded.has_rewards:
        tell(
            f"The demonstrations have {len(recorded.action):,} steps in "
            f"{recorded.ended.sum():,} episodes"
            + ", and no reward, so they serve for imitation only" * (not recorded.has_rewards)
            + f". These arrays are not read: {', '.join(unused)}" * bool(unused)
            + "."
        )
    if recorded.has_rewards and schedule_of(settings).replays:
        check_room(agent_settings(settings).buffer_capacity, recorded, ALONE)
    return (
        with_inputs(recorded, Control(control, Actions(env.actions)))
        if control.is_used
        else recorded
    )


@contextlib.contextmanager
def _naming(settings: Settings, files: str) -> Iterator[None]:
    try:
        yield
    except BadDataError as error:
        with naming_default_env(settings):
            raise UsageError(f"demonstrations, {files}: {error}.") from None


def _from_logs(
    settings: Settings, env: EnvDescription, tell: Callable[[str], object], given: Sequence[Array]
) -> Recorded:
    log = read_logs(settings, tuple(settings.limits))
    forget_logs()
    for notice in log.notices:
        tell(notice)
    # Its ranges are not judged yet, as a plant's log may be of steady operation only.
    table = table_of_log(log, settings.log_columns or {}, env, given)
    return table.transitions(None, tuple(settings.limits))


def _from_arrays(
    source: str,
    settings: Settings,
    env: EnvDescription,
    tell: Callable[[str], object],
    given: Sequence[Array],
) -> tuple[Recorded, list[str]]:
    """Also returns the names of the arrays that are not read."""
    path, measured = paths.absolute(source), tuple(settings.limits)
    if path.is_file() or (path.suffix and not path.is_dir()):
        arrays, unused = _from_file(path, env, measured)
    else:
        arrays, unused = _from_minari(source, env, tell), []
    table = Table(arrays, env, unused, given)
    recorded = table.transitions(settings.crash_penalty, measured)
    # Whole episodes include their beginnings, while other steps may be of steady operation only.
    if given and table.whole_episodes >= plausibility.ENOUGH_EPISODES:
        plausibility.RangeCheck(source, recorded, env.parts).judge(given, "at first")
    return recorded, unused


def _joined(pieces: Mapping[str, Recorded]) -> Recorded:
    if len(every := list(pieces.values())) == 1:
        return every[0]
    if len(names := {x.has_rewards: name for name, x in pieces.items()}) > 1:
        raise UsageError(
            f"demonstrations: there are rewards in {names[True]}, but none in {names[False]}. Give "
            'all of them rewards, or none. A log needs a "reward" in log_columns or a '
            "reward_function, and an .npz file needs an array named reward."
        )

    def joined(arrays: Sequence[Array | None], absent: float) -> Array:
        blanks = (np.full(len(x.action), absent, np.float32) for x in every)
        return np.concatenate([y if x is None else x for x, y in zip(arrays, blanks, strict=True)])

    seen, *by_step, finals, durations, measured = zip(*every, strict=True)
    parts, last_parts = ([*map(np.concatenate, zip(*x, strict=True))] for x in (seen, finals))
    duration = joined(durations, 1) if any(x is not None for x in durations) else None
    further = {
        name: joined([x.get(name) for x in measured], np.nan) for y in measured for name in y
    }
    return Recorded._make((parts, *map(np.concatenate, by_step), last_parts, duration, further))


def _from_file(
    path: Path, env: EnvDescription, measured: Sequence[str]
) -> tuple[dict[str, Array], list[str]]:
    """Returns the arrays, and the names of those in the file that are not read."""
    if not path.is_file():
        raise BadDataError("there is no such file")
    wanted = [*(leaf.name for leaf in Actions(env.actions).leaves), *_NAMES]
    wanted += ["format_version", "action_repeat", DURATION, *(INFO + x for x in measured)]
    wanted += [prefix + part.name for part in env.parts for prefix in ("", "final_")]
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: _array(archive, name) for name in archive if name in wanted}
            unused = [x for x in archive if x not in wanted and not x.startswith((INFO, FOR_PLOTS))]
    except BadDataError:
        raise
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile):
        raise BadDataError(
            "it is not an .npz file of numbers, such as evaluate --record and numpy.savez write. "
            "The name of a log must end in .csv, .tsv, .txt, .xlsx or .parquet"
        ) from None
    if "format_version" in arrays:  # which a recording has
        storage.check_format_version(arrays["format_version"].tolist(), path)
        arrays.setdefault("action_repeat", np.array(1))
    for held in np.unique(arrays.get("action_repeat", ())).tolist():
        if held != env.action_repeat:
            raise BadDataError(
                f"its action_repeat is {held!r}, and the run's {env.action_repeat}. A row must be "
                "one of the agent's decisions, so give both the same action_repeat"
            )
    return arrays, unused


def _array(archive: Mapping[str, Array], name: str) -> Array:
    try:
        return np.asarray(archive[name])
    except ValueError:
        raise BadDataError(
            f"{name} holds Python objects, as text or columns of mixed types become. Convert it "
            "to numbers, as with .astype(float) or pandas.factorize"
        ) from None


def _from_minari(
    source: str, env: EnvDescription, tell: Callable[[str], object]
) -> dict[str, Array]:
    """`source` is a dataset's id or its folder. Nothing is downloaded."""
    try:
        from minari import MinariDataset
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage import get_dataset_path

        given = paths.absolute(source)
        folder = given if given.is_dir() else get_dataset_path(source)
        if not (folder := folder / "data" if (folder / "data").is_dir() else folder).is_dir():
            raise BadDataError("it is no file, and no Minari dataset on this machine")
        metadata = MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= set(metadata):
            raise BadDataError("it lacks its spaces, so Minari would run the env that it names")
        episodes = list((dataset := MinariDataset(folder)).iterate_episodes())
        if metadata.get("jpeg_encoding", True):
            _tell_of_jpeg(dataset.observation_space, env, tell)
        columns = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
        arrays = {x: np.concatenate([getattr(e, y) for e in episodes]) for x, y in columns.items()}
        for leaf in Actions(env.actions).leaves:
            taken = [functools.reduce(operator.getitem, leaf.path, x.actions) for x in episodes]
            arrays[leaf.name] = np.concatenate(taken)
        arrays["episode"] = np.repeat([x.id for x in episodes], [len(x) for x in episodes])
        for part in env.parts:
            seen = [functools.reduce(operator.getitem, part.path, x.observations) for x in episodes]
            arrays[part.name] = np.concatenate([x[:-1] for x in seen])
            arrays[f"final_{part.name}"] = np.array([x[-1] for x in seen])
        if all("action_mask" in (x.infos or ()) for x in episodes):
            masks = [x.infos["action_mask"][: len(x)] for x in episodes]
            arrays["action_mask"] = np.concatenate(masks)
        if all(info.DURATION in (x.infos or ()) for x in episodes):  # the first is the reset's
            arrays[DURATION] = np.concatenate([x.infos[info.DURATION][-len(x) :] for x in episodes])
    except BadDataError:
        raise
    except ImportError as error:
        needs = f'as a Minari dataset it needs {error.name}: pip install ".[minari]"'
        raise BadDataError(f"it is no file, and {needs}") from None
    except (OSError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise BadDataError(f"Minari cannot read it with this env's spaces ({error!r})") from None
    return arrays


def _tell_of_jpeg(space: Any, env: EnvDescription, tell: Callable[[str], object]) -> None:
    from minari.dataset import minari_storage

    is_image = getattr(minari_storage, "is_image_space", lambda _: False)  # before 0.5.3, no JPEG
    leaves = {x.name: functools.reduce(operator.getitem, x.path, space) for x in env.parts}
    if names := [name for name, leaf in leaves.items() if is_image(leaf)]:
        tell(
            f"Minari has stored {' and '.join(names)} of the demonstrations as JPEG, so those "
            "images are not exactly the env's, and fine detail is lost. For exact ones, record "
            "with jpeg_encoding=False, or with evaluate --record."
        )
