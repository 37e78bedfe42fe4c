"""Tells a user who forgot --env that an error is about the default env."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from exarl_lite.config.sections import DEFAULT_ENV, EnvSettings
from exarl_lite.errors import UsageError

_NOTE = f"The env is {DEFAULT_ENV}, which is the default. To use another, give --env."


@contextmanager
def naming_default_env(settings: EnvSettings) -> Iterator[None]:
    """Wraps code that builds the env, or fits an agent, policy, controller or log to it."""
    try:
        yield
    except Exception as error:
        if settings.env == DEFAULT_ENV:
            if isinstance(error, UsageError):
                error.args = (f"{error} {_NOTE}",)
            else:
                error.add_note(_NOTE)
        raise
