"""The run's `policy/`. Nothing but a better policy replaces it.

The policy that a start finds there is kept as `policy-N` when that start replaces it. A score is
stored with a checksum of what is known to decide scores, and holds only under that checksum.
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
from exarl_lite.run.assembly import Learning, save_policy
from exarl_lite.run.output.folder import RunFolder
from exarl_lite.run.plan import Plan
from exarl_lite.workflows.coordination.candidates import Candidate, InitialPolicy

SCORING_KEYS = (
    *("env", "env_kwargs", "env_wrappers", "load_env_module"),
    *("n_steps", "eval_max_steps", "crash_penalty", "eval_actions"),
)


def scoring(settings: Mapping[str, Any], env_files: Checksums) -> int:
    """A file counts by its name and content, and not by where it is."""
    values = [plain(settings.get(key)) for key in SCORING_KEYS]
    named = paths.map_files(values, lambda file: Path(file).name)
    text = json.dumps([named, sorted(env_files.values())], sort_keys=True)
    if re.search(r":[\w.]*<\w+>", text):  # of a lambda or a partial, the name says nothing
        text += str(time.time_ns())
    return zlib.crc32(text.encode())


class BestPolicy:
    """`note` takes an event's kind and detail."""

    def __init__(
        self,
        plan: Plan,
        learning: Learning,
        run_folder: RunFolder,
        note: Callable[[str, str], None],
    ) -> None:
        self.problem: WriteError | None = None  # why the best is not on disk
        self._plan, self._learning, self._run_folder, self._note = plan, learning, run_folder, note
        self.scoring = scoring(dict(plan.settings), plan.env_files)
        self._best: Candidate | None = None
        self._to_keep: Candidate | None = None  # it is on disk, and must not be overwritten

    @property
    def _path(self) -> Path:
        return self._run_folder.path / policy_files.FOLDER

    def start(self) -> InitialPolicy | None:
        """`policy/` may be newer than the checkpoint. If there is one, it is the one to beat."""
        settings, learner = self._plan.settings, self._learning.learner
        if self._learning.network is None:
            return None
        if (saved := self._read()) is not None and (saved.snapshot.version or settings.warm_start):
            return InitialPolicy(saved, is_saved=True)
        if settings.warm_start and not learner.updates:
            return InitialPolicy(Candidate(learner.policy(), 0, 0.0), is_saved=False)
        return None

    def _read(self) -> Candidate | None:
        """With its score, unless that is known to be of another plant."""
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
        plan = self._plan
        before = scoring(plan.manifest.settings if plan.manifest else {}, plan.env_files)
        notes = migration.upgrade_policy_notes(policy_files.load_notes(self._path), before)
        is_valid = plan.settings.eval_episodes and notes["scoring"] == self.scoring
        score = notes.get("score") if is_valid else None
        when = int(notes.get("env_steps", 0)), notes.get("seconds", 0.0)
        way = notes.get("crashed", 0.0), bool(notes.get("samples")), int(notes.get("horizon", 0))
        others = notes.get("epsilon", 0.0), bool(notes.get("imitates"))
        self._best = Candidate._make((snapshot, *when, score, *way, *others))
        if snapshot.version or self._plan.settings.warm_start:
            self._to_keep = self._best
        return self._best

    def save(self, candidate: Candidate) -> None:
        """If the disk refuses it, it is held in memory for `ensure_saved`."""
        if self._learning.network is None:
            return
        old = self._best
        if old and candidate.score is None and _same(old, candidate) and self._is_saved():
            return
        self._best = candidate
        if old and old.snapshot.version and candidate.score is None:  # they were not compared
            self._to_keep = self._to_keep or old
        snapshot, env_steps, seconds, score, crashed, samples, horizon, epsilon, _ = candidate
        notes = {"env_steps": env_steps, "seconds": seconds, "samples": samples, "epsilon": epsilon}
        notes["imitates"] = candidate.imitates
        if score is not None:
            notes |= {
                "score": score,
                "crashed": crashed,
                "horizon": horizon,
                "scoring": self.scoring,
            }
        try:
            with storage.writing(self._path):
                self._keep_old(candidate)
                save_policy(self._path, self._learning.network, snapshot, **notes)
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
