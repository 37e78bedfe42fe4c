"""The two ways in which something goes wrong: bad input, or a run that fails."""

import traceback


class UsageError(ValueError):
    """A setting, file or argument is wrong. The message says what to change."""


class CodeNeededError(UsageError):
    """A policy holds layers that only the user's code defines, and that code was not named."""


class OldInterfaceError(UsageError):
    """The env follows the old Gym interface."""


class RunError(RuntimeError):
    """A run has started but cannot continue, as when the env gives NaN or the disk is full."""


class WriteError(OSError, RunError):
    """A file of ours cannot be written, as on a full disk."""

    def __str__(self) -> str:
        return f"{self.filename} cannot be written: {self.strerror}."


class EnvOutputError(RunError):
    """An env's answer cannot be used. `kind` names the fault, as `check` reports it."""

    def __init__(self, message: str, kind: str = "refused") -> None:
        super().__init__(message)
        self.kind = kind


class UnrecoverableEnvError(RunError):
    """An env has failed in a way that a restart cannot repair."""


class ActorError(RunError):
    """Another rank has failed. The message is the complete report."""


def describe_failure(error: BaseException, rank: int) -> str:
    if isinstance(error, ActorError):
        return str(error)
    if isinstance(error, RunError):
        return f"The run failed on rank {rank}: {error}"
    return f"The run failed on rank {rank}:\n" + "".join(traceback.format_exception(error)).rstrip()
