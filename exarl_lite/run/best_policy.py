"""The run's `policy/` folder, which only a better policy replaces.

When a resumed run replaces the policy that it found there, it keeps a copy as `policy-N`.
"""

from __future__ import annotations

import json
import re
import shutil
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import migration, paths, storage
from exarl_lite.config.files import plain
from exarl_lite.config.origin import Checksums
from exarl_lite.errors import UsageError, WriteError
from exarl_lite.policy import policy_files
from exarl_lite.run.assembly import Learning
from exarl_lite.run.output.folder import RunFolder
from exarl_lite.run.plan import Plan
from exarl_lite.workflows.coordination.candidates import Candidate, InitialPolicy

SCORING_KEYS = (
    *("env", "env_kwargs", "env_wrappers", "load_env_module"),
    *("n_steps", "eval_max_steps", "crash_penalty", "eval_actions"),
)
# The fields of a `Candidate` that are stored with its weights, and their types.
_NOTES = {"env_steps": int, "seconds": float, "crashed": float, "horizon": int}
_NOTES |= {"samples": bool, "epsilon": float, "imitates": bool}


def _scoring(settings: Mapping[str, Any], env_files: Checksums) -> int:
    """A checksum of what decides scores. A stored score is valid only while this is unchanged."""
    values = [plain(settings.get(key)) for key in SCORING_KEYS]
    named = paths.map_files(values, lambda file: Path(file).name)  # a project may have moved
    text = json.dumps([named, sorted(env_files.values())], sort_keys=True)
    if re.search(r":[\w.]*<\w+>", text):  # a lambda's name does not identify it
        text += str(time.time_ns())
    return zlib.crc32(text.encode())


class BestPolicy:
    def __init__(
        self,
        plan: Plan,
        env_files: Checksums,
        learning: Learning,
        run_folder: RunFolder,
        note: Callable[[str, str], None],  # logs an event's kind and detail
    ) -> None:
        self.problem: WriteError | None = None  # why the best policy is not on disk
        self._settings, self._learning = plan.settings, learning
        self._run_folder, self._note = run_folder, note
        self.scoring = _scoring(dict(plan.settings), env_files)
        self._scoring_before = _scoring(plan.manifest.settings if plan.manifest else {}, env_files)
        self._best: Candidate | None = None
        self._to_keep: Candidate | None = None  # to be copied before it is overwritten

    @property
    def _path(self) -> Path:
        return self._run_folder.path / policy_files.FOLDER

    def start(self) -> InitialPolicy | None:
        """Return the policy that new ones must beat. It may be newer than the checkpoint."""
        settings, learner = self._settings, self._learning.learner
        if self._learning.network is None:
            return None
        self._best = self._read()
        if self._best is not None and (self._best.snapshot.version or settings.warm_start):
            self._to_keep = self._best
            return InitialPolicy(self._best, is_saved=True)
        if settings.warm_start and not learner.updates:
            return InitialPolicy(Candidate(learner.policy(), 0, 0.0), is_saved=False)
        return None

    def _read(self) -> Candidate | None:
        if not self._path.exists():
            return None
        try:
            blueprint, snapshot = policy_files.load_policy(self._path)
            if storage.as_json(blueprint.spec) != storage.as_json(self._learning.blueprint.spec):
                raise UsageError("It is of another model.")
        except UsageError as error:
            aside = self._path.rename(storage.next_free_path(self._path))
            self._note("policy kept", f"the run cannot use its policy, now {aside.name}. {error}")
            return None
        notes = migration.upgrade_policy_notes(
            policy_files.load_notes(self._path), self._scoring_before
        )
        is_valid = self._settings.eval_episodes and notes["scoring"] == self.scoring
        known: dict[str, Any] = {x: kind(notes.get(x, 0)) for x, kind in _NOTES.items()}
        return Candidate(snapshot, score=notes.get("score") if is_valid else None, **known)

    def save(self, candidate: Candidate) -> None:
        """If the write fails, `ensure_saved` tries again."""
        if self._learning.network is None:
            return
        old = self._best
        if old and candidate.score is None and _same(old, candidate) and self._is_saved():
            return
        self._best = candidate
        if old and old.snapshot.version and candidate.score is None:  # they were not compared
            self._to_keep = self._to_keep or old
        notes = {name: getattr(candidate, name) for name in _NOTES}
        if candidate.score is None:
            del notes["crashed"], notes["horizon"]
        else:
            notes |= {"score": candidate.score, "scoring": self.scoring}
        try:
            with storage.writing(self._path):
                self._keep_old(candidate)
                policy_files.save_policy(
                    self._path, self._learning.network, candidate.snapshot, **notes
                )
        except WriteError as error:
            if self.problem is None:
                self._note("policy not saved", f"{error} The run holds it, and tries again.")
            self.problem = error
        else:
            self.problem = None

    def ensure_saved(self) -> None:
        if self._best is not None and not self._is_saved():
            self.save(self._best)

    def _is_saved(self) -> bool:
        return self.problem is None and policy_files.is_whole(self._path)

    def _keep_old(self, new: Candidate) -> None:
        if self._to_keep is None or _same(self._to_keep, new):
            return
        if self._path.exists():
            with storage.replacing(aside := storage.next_free_path(self._path)) as draft:
                shutil.copytree(self._path, draft)
            self._note("policy kept", f"the policy that a new one replaces is now {aside.name}")
        self._to_keep = None


def _same(one: Candidate, other: Candidate) -> bool:
    arrays = map(np.array_equal, one.snapshot[1:], other.snapshot[1:])
    return (one.samples, one.epsilon) == (other.samples, other.epsilon) and all(arrays)
