"""Run under mpiexec with a JSON file of named settings: trains each in turn, on the same ranks.

Settings with "resume" go on with that folder, and those with "signal_at" are stopped after so many
steps. "stand_in" chooses the learner of one run, and "preparation" shortens the imitation of
demonstrations. Each learner leaves a checksum of its state.
"""

import importlib
import json
import os
import signal
import sys
import zlib
from pathlib import Path

import exarl_lite
from exarl_lite.run import checkpoints
from tests.stand_in import hooks

plan = Path(sys.argv[1])
broadcast_weights = checkpoints.broadcast_weights


def noting(learner, group):
    checksum = zlib.crc32(b"".join(x.tobytes() for x in learner.get_state().values()))
    (plan.parent / f"{name}.{group.replicas.position}.crc").write_text(str(checksum))
    return broadcast_weights(learner, group)


def stop(event):
    if event.env_steps > signal_at:
        signal.raise_signal(signal.SIGTERM)


checkpoints.broadcast_weights = noting
is_marked = bool(os.environ.get(hooks.LEARNER))
for name, settings in json.loads(plan.read_text()).items():
    os.environ[hooks.LEARNER] = "1" * settings.pop("stand_in", is_marked)
    if steps := settings.pop("preparation", None):
        phases = importlib.import_module("exarl_lite.agents.teaching.phases")
        phases._PREPARATION = steps, steps
    if signal_at := settings.pop("signal_at", None):
        settings["callbacks"] = stop
    if "resume" in settings:
        result = exarl_lite.resume(settings.pop("resume"), **settings)
    else:
        result = exarl_lite.train(**settings, output_dir=plan.parent / name, quiet=True)
    assert (result.run_dir / "summary.json").is_file()  # on every rank
