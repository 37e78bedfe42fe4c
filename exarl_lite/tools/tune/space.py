"""The file that says which settings `tune` may change, and to what."""

from __future__ import annotations

import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna import distributions

from exarl_lite import paths
from exarl_lite.config.entries import Entry, read_as, tidy_key
from exarl_lite.config.files import read_object
from exarl_lite.config.resolve import check_alone
from exarl_lite.config.sections import OutputSettings
from exarl_lite.config.settings import Settings
from exarl_lite.config.values import Count, Positive
from exarl_lite.errors import UsageError

_OWNED_BY_TUNE = ("seed", "learner_procs", "process_per_env", "backend", "num_gpus")
_FORMS = 'a list of choices, or {"low": ..., "high": ...} with "log": true or a "step"'


def read_space(path: Path, kind: type[Settings]) -> dict[str, Any]:
    """Returns Optuna's distribution for each key. Choices are JSON, as Optuna takes no lists."""
    space = {}
    for spelling, form in read_object(path).items():
        key = tidy_key(spelling)
        if key in _OWNED_BY_TUNE or key in OutputSettings.model_fields:
            raise UsageError(f"{path} has {key}, which tune cannot search. Remove it.")
        if key in space:
            raise UsageError(f"{path} has {key} twice. Keep one.")
        try:
            space[key] = _distribution(kind, key, form, path)
        except (TypeError, ValueError, KeyError) as error:
            if isinstance(error, UsageError):
                raise
            cause = f" ({error})" if isinstance(error, ValueError) and str(error) else ""
            raise UsageError(f"In {path}, {key} must be {_FORMS}{cause}.") from None
    if not space:
        raise UsageError(f"{path} has no setting to search. Give each as {_FORMS}.")
    return space


def values_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {key: json.loads(x) if isinstance(x, str) else x for key, x in parameters.items()}


def points_of(space: Mapping[str, Any], count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Yields all points of the space in random order, or `count` draws if there are more."""
    axes = [_axis(distribution, count) for distribution in space.values()]
    if all(axes) and math.prod(map(len, axes)) <= count:
        grid = list(itertools.product(*axes))
        random.Random(seed).shuffle(grid)
        yield from (dict(zip(space, point, strict=True)) for point in grid)
    else:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        yield from (study.ask(dict(space)).params for _ in range(count))


def _axis(distribution: Any, most: int) -> Sequence[Any]:
    """Every value that it can take, or none if there are more than `most`."""
    if isinstance(distribution, distributions.CategoricalDistribution):
        return list(distribution.choices)
    low, high, step = distribution.low, distribution.high, distribution.step
    if low == high:
        return [low]
    if step is None or (steps := round((high - low) / step)) >= most:
        return []
    return [min(low + index * step, high) for index in range(steps + 1)]


def _distribution(kind: type[Settings], key: str, form: Any, path: Path) -> Any:
    if isinstance(form, dict) and form.keys() == {"choices"}:
        form = form["choices"]
    if isinstance(form, list):
        form = [paths.resolve_reference(choice, paths.absolute(path).parent) for choice in form]
        for choice in form:
            check_alone(kind, key, choice, path)
        return distributions.CategoricalDistribution([json.dumps(choice) for choice in form])
    if not isinstance(form, dict) or form.keys() - {"low", "high", "log", "step"}:
        raise TypeError
    low, high = (check_alone(kind, key, form[end], path) for end in ("low", "high"))
    if not {type(low), type(high)} <= {int, float}:
        raise TypeError

    def option(name: str, of_type: Any, wanted: str, default: Any) -> Any:
        if form.get(name) is None:
            return default
        entry = Entry(form[name], f"In {path}, the {name} of {key}", str(path))
        return read_as(of_type, entry, wanted)

    log = option("log", bool, "true or false", False)
    if isinstance(low, int):
        step = option("step", Count, "a whole number from 1 up", 1)
        return distributions.IntDistribution(low, high, log, step)
    return distributions.FloatDistribution(
        low, high, log, option("step", Positive, "above 0", None)
    )
