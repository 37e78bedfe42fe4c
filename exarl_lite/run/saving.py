"""The learners' joint work on a checkpoint: writing one, and taking up from one."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from exarl_lite.agents.protocols import Learner
from exarl_lite.run import checkpoints
from exarl_lite.run.checkpoints import LEARNER, Checksums, Manifest, replay_part
from exarl_lite.workflows.team import Team


def restore(learner: Learner, run_dir: Path, manifest: Manifest) -> None:
    learner.restore(checkpoints.read_part(run_dir, manifest, LEARNER))
    parts = map(replay_part, range(len(manifest.parts) - 1))
    learner.restore_replay([checkpoints.read_part(run_dir, manifest, part) for part in parts])


def level(learner: Learner, team: Team) -> bool:
    """Give every learner the leader's weights, if theirs differ. Returns whether they did.

    They make the same updates, so only different processors, rounding differently, can part them.
    """
    if team.replicas.size == 1:
        return False
    checksums = team.gather(zlib.crc32(learner.snapshot().weights.tobytes()))
    stored = team.share(learner.stored() if len(set(checksums)) > 1 else None)
    if stored is not None:
        learner.restore(stored)
    return stored is not None


class Saver:
    """`describe` is given on the leader alone. It makes the manifest for a number and its parts."""

    def __init__(
        self,
        run_dir: Path,
        learner: Learner,
        team: Team,
        last: Manifest | None,
        describe: Callable[[int, dict[str, Checksums]], Manifest] | None,
    ) -> None:
        self._run_dir, self._learner, self._team = run_dir, learner, team
        self._last, self._describe = last, describe
        self._number = 0 if last is None else last.number

    def save(self) -> str | None:
        """All learners call it together. On the leader it returns why it failed, if it did."""
        self._number += 1
        written = self._team.gather(self._write_own_parts())
        if self._describe is None:
            return None
        problem = next((parts for parts in written if isinstance(parts, str)), None)
        if problem is None:
            return self._commit({name: sums for parts in written for name, sums in parts.items()})
        checkpoints.remove_all_but(self._run_dir, 0 if self._last is None else self._last.number)
        return problem

    def amend(self) -> None:
        """On the leader, after the last save: take in what the closing evaluations have logged."""
        if self._last is not None and self._last.number == self._number:
            self._commit(self._last.parts)

    def _write_own_parts(self) -> dict[str, Checksums] | str:
        parts: dict[str, Any] = {
            replay_part(self._team.replicas.position): self._learner.stored_replay()
        }
        if self._describe is not None:
            parts[LEARNER] = self._learner.stored()
        try:
            return {
                name: checkpoints.write_part(self._run_dir, self._number, name, arrays)
                for name, arrays in parts.items()
            }
        except OSError as error:
            return str(error)

    def _commit(self, parts: dict[str, Checksums]) -> str | None:
        assert self._describe is not None
        try:
            checkpoints.commit(self._run_dir, manifest := self._describe(self._number, parts))
        except OSError as error:
            return str(error)
        self._last = manifest
        return None
