"""Recorded episodes, from a file of arrays or from Minari: read and checked."""

from __future__ import annotations

import functools
import operator
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from exarl_lite import paths, storage
from exarl_lite.agents.settings import agent_settings
from exarl_lite.agents.table import algorithm_of
from exarl_lite.agents.teaching.recorded import Recorded, check_room
from exarl_lite.config.default_env import naming_default_env
from exarl_lite.config.settings import Settings
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.guard import LARGEST_REWARD
from exarl_lite.envs.observations import Part
from exarl_lite.errors import UsageError
from exarl_lite.learning.replicas import ALONE
from exarl_lite.trajectory import Array

_FLAGS = ("terminated", "truncated", "crashed")
_NAMES = ("reward", "episode", "action_mask", "observation.action_mask", *_FLAGS)
_ROUNDING = 1e-5  # of an action's range, by which one may lie outside it


def read_demonstrations(
    settings: Settings, env: EnvDescription, tell: Callable[[str], object] = lambda _: None
) -> Recorded | None:
    if (source := settings.demonstrations) is None:
        return None
    path = paths.absolute(source)
    try:
        is_file = path.is_file() or (bool(path.suffix) and not path.is_dir())
        arrays, unused = _from_file(path, env) if is_file else (_from_minari(source, env), [])
        recorded = _Table(arrays, env, unused).transitions(settings.crash_penalty)
    except _BadDataError as error:
        with naming_default_env(settings):
            raise UsageError(f"demonstrations, {paths.as_typed(Path(source))}: {error}.") from None
    if unused or not recorded.has_rewards:
        tell(
            f"The demonstrations have {len(recorded.action):,} steps in "
            f"{recorded.ended.sum():,} episodes"
            + ", and no reward, so they serve for imitation only" * (not recorded.has_rewards)
            + f". These arrays are not read: {', '.join(unused)}" * bool(unused)
            + "."
        )
    if recorded.has_rewards and algorithm_of(settings).data == "replay":
        check_room(agent_settings(settings).buffer_capacity, recorded, ALONE)
    return recorded


class _BadDataError(ValueError):
    pass


def _from_file(path: Path, env: EnvDescription) -> tuple[dict[str, Array], list[str]]:
    """Also gives the names of the arrays that mean nothing here."""
    if not path.is_file():
        raise _BadDataError("there is no such file")
    wanted = [
        *(leaf.name for leaf in Actions(env.actions).leaves),
        *_NAMES,
        "format_version",
        "action_repeat",
    ]
    wanted += [prefix + part.name for part in env.parts for prefix in ("", "final_")]
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: _array(archive, name) for name in archive if name in wanted}
            unused = [x for x in archive if x not in wanted and not x.startswith("info/")]
    except _BadDataError:
        raise
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile):
        raise _BadDataError(
            "it is not an .npz file of numbers, such as evaluate --record and numpy.savez write. "
            "The manual shows how to make one from a CSV log"
        ) from None
    if "format_version" in arrays:  # which a recording has
        storage.check_format_version(arrays["format_version"].tolist(), path)
        if (held := np.asarray(arrays.get("action_repeat", 1)).tolist()) != env.action_repeat:
            raise _BadDataError(f"its action_repeat is {held}, and the run's {env.action_repeat}")
    return arrays, unused


def _array(archive: Mapping[str, Array], name: str) -> Array:
    try:
        return np.asarray(archive[name])
    except ValueError:
        raise _BadDataError(
            f"{name} holds Python objects, as text or columns of mixed types become. Convert it "
            "to numbers, as with .astype(float) or pandas.factorize"
        ) from None


def _from_minari(source: str, env: EnvDescription) -> dict[str, Array]:
    """By its id or its folder. Nothing is downloaded."""
    try:
        from minari import MinariDataset
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage import get_dataset_path

        given = paths.absolute(source)
        folder = given if given.is_dir() else get_dataset_path(source)
        if not (folder := folder / "data" if (folder / "data").is_dir() else folder).is_dir():
            raise _BadDataError("it is no file, and no Minari dataset on this machine")
        if not {"observation_space", "action_space"} <= set(
            MinariStorage.read_raw_metadata(folder)
        ):
            raise _BadDataError("it lacks its spaces, so Minari would run the env that it names")
        episodes = list(MinariDataset(folder).iterate_episodes())
        columns = {"reward": "rewards", "terminated": "terminations"}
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
    except _BadDataError:
        raise
    except ImportError as error:
        needs = f'as a Minari dataset it needs {error.name}: pip install ".[minari]"'
        raise _BadDataError(f"it is no file, and {needs}") from None
    except (OSError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise _BadDataError(f"Minari cannot read it with this env's spaces ({error!r})") from None
    return arrays


class _Table:
    """The arrays of a recording, with a row for each step."""

    def __init__(
        self, arrays: Mapping[str, Array], env: EnvDescription, unused: Sequence[str]
    ) -> None:
        self._arrays, self._env, self._actions = arrays, env, Actions(env.actions)
        for name in [part.name for part in env.parts] + [x.name for x in self._actions.leaves]:
            if name not in arrays:
                raise _BadDataError(
                    f"it has no array {name}, but only {', '.join([*arrays, *unused])}"
                )
        self._count = count = len(np.atleast_1d(arrays[self._actions.leaves[0].name]))
        if not count:
            raise _BadDataError("it has no steps")
        self._labels = labels = arrays.get("episode", np.zeros(count, int))
        if labels.shape != (count,):
            raise _BadDataError(f"episode should have shape {(count,)}, but has {labels.shape}")
        self._ended = np.append(labels[1:] != labels[:-1], True)
        self._flags: dict[str, Array] = {}
        for name in _FLAGS:
            flags = self._numbers(name, ()) if name in arrays else np.zeros(count)
            self._refuse((flags != 0) & (flags != 1), f"{name} is neither true nor false", flags)
            self._flags[name] = flags != 0
        self._ended |= np.any(list(self._flags.values()), axis=0)

    def transitions(self, crash_penalty: float | None) -> Recorded:
        """A step whose outcome is unknown only serves as the outcome of the one before."""
        ended, crashed, parts = self._ended, self._flags["crashed"], self._env.parts
        seen, mask = [self._observations(part) for part in parts], self._masks()
        action, reward = self._own_actions(mask), self._rewards()
        terminated = self._flags["terminated"] | crashed
        following = [np.concatenate([x[1:], x[-1:]]) for x in seen]
        unknown = ended & ~terminated
        if all(f"final_{part.name}" in self._arrays for part in parts):
            unknown[:] = False
            for part, later in zip(parts, following, strict=True):
                later[ended] = self._observations(part, np.flatnonzero(ended))
        if crash_penalty is None:
            unknown |= crashed
        elif "reward" in self._arrays:
            reward[crashed] = crash_penalty
        if unknown.all():
            raise _BadDataError("no episode has more than one step, so nothing follows any")
        kept, ended = ~unknown, ended | np.append(unknown[1:], False)
        finals = [x[kept & ended] for x in following]
        columns = (x[kept] for x in (action, reward, mask, terminated, ended))
        return Recorded._make(([x[kept] for x in seen], *columns, finals))

    def _observations(self, part: Part, last_rows: Array | None = None) -> Array:
        name = part.name if last_rows is None else f"final_{part.name}"
        values = self._numbers(name, part.shape, last_rows)
        with np.errstate(invalid="ignore", over="ignore"):
            stored = values.astype(part.dtype)
        wrong = np.abs(values) > LARGEST_REWARD if part.is_float else stored != values
        if part.kind == "categorical":
            index = (stored.reshape(len(stored), -1) - part.starts).reshape(stored.shape)
            wrong |= (index < 0) | (index >= np.reshape(part.sizes, part.shape))
        self._refuse(wrong, f"{name} is outside its space", values, last_rows)
        return stored

    def _own_actions(self, mask: Array) -> Array:
        actions, spec = self._actions, self._actions.spec
        leaves = [self._numbers(x.name, x.shape).reshape(self._count, -1) for x in actions.leaves]
        given = np.concatenate(leaves, axis=1, dtype=np.float64)
        if spec.low:
            (low, high), slack = actions.bounds, _ROUNDING * 2 * np.abs(actions.affine[1])
        else:
            low, high = np.array(spec.starts), np.add(spec.starts, spec.sizes) - 1
            slack = np.zeros(1)
            self._refuse(given != given.round(), "action is no whole number", given)
        bounds = f"action is outside its bounds, {low.tolist()} to {high.tolist()}"
        self._refuse((given < low - slack) | (given > high + slack), bounds, given)
        own = actions.from_env(given.clip(low, high))
        self._refuse(~actions.are_legal(own, mask), "action is one that its mask forbids", given)
        return own

    def _rewards(self) -> Array:
        if "reward" not in self._arrays:
            return np.full(self._count, np.nan, np.float32)
        given = self._numbers("reward", ())
        self._refuse(np.abs(given) > LARGEST_REWARD, "reward is too large", given)
        return given.astype(np.float32)

    def _masks(self) -> Array:
        names = ("action_mask", "observation.action_mask")
        name = next((name for name in names if name in self._arrays), None)
        if name is None or self._actions.continuous:
            return np.ones((self._count, self._actions.choices), bool)
        return self._numbers(name, (self._actions.choices,)) > 0

    def _numbers(self, name: str, shape: tuple[int, ...], rows: Array | None = None) -> Array:
        values, wanted = self._arrays[name], (self._count if rows is None else len(rows), *shape)
        if values.dtype.kind not in "biuf":
            raise _BadDataError(f"{name} should hold numbers, but holds {values.dtype}")
        if values.shape[:1] != wanted[:1] or _squeezed(values.shape[1:]) != _squeezed(shape):
            fitting = len(np.atleast_1d(values)) * (_squeezed(values.shape[1:]) == _squeezed(shape))
            where = "Its last rows belong to no step"
            if fitting < wanted[0]:
                place = self._place(fitting if rows is None else rows[fitting])
                where = f"The first that does not fit is {place}"
            raise _BadDataError(
                f"{name} should have a row for each {'step' if rows is None else 'episode'}, and "
                f"so the shape {wanted}, but has {values.shape}. {where}"
            )
        values = values.reshape(wanted)
        self._refuse(~np.isfinite(values), f"{name} holds NaN or inf", values, rows)
        return values

    def _refuse(self, wrong: Array, problem: str, values: Array, rows: Array | None = None) -> None:
        """`rows` are those of the steps that `values` belong to, if not to all."""
        for index in np.flatnonzero(wrong.reshape(len(wrong), -1).any(axis=1))[:1]:
            place = self._place(index if rows is None else rows[index])
            shown = np.array2string(values[index], threshold=12)
            raise _BadDataError(f"in {place}, {problem}: {shown}")

    def _place(self, row: int) -> str:
        earlier = np.flatnonzero(self._ended[:row])
        episode = self._labels[row] if "episode" in self._arrays else len(earlier)
        return f"episode {episode}, step {row - (earlier[-1] + 1 if len(earlier) else 0)}"


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
