"""An error about the env must not leave a user who forgot --env thinking of their own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from exarl_lite.config.settings import DEFAULT_ENV, EnvSettings
from exarl_lite.errors import UsageError

_NOTE = f"The env is {DEFAULT_ENV}, which is the default. To use another, give --env."


@contextmanager
def naming_default_env(settings: EnvSettings) -> Iterator[None]:
    """Around code that builds the env, or fits an agent, policy, controller or log to it."""
    try:
        yield
    except Exception as error:
        if settings.env == DEFAULT_ENV:
            if isinstance(error, UsageError):
                error.args = (f"{error} {_NOTE}",)
            else:
                error.add_note(_NOTE)
        raise
