"""Python runs this file at its start, because conftest.py puts this folder on PYTHONPATH."""

from tests.stand_in import hooks

hooks.install()
