"""What a release stored opens, whole, in every later one. Never regenerate these files."""

import json

import numpy as np
import pytest

from exarl_lite import Policy, storage
from exarl_lite.agents.catalog import lineage
from exarl_lite.config.files import plain
from exarl_lite.config.resolve import resolve
from tests.support import ROOT

STORED = ROOT / "tests" / "stored"
RUNS = sorted(STORED.glob("format_*/*"))


def test_every_format_version_has_runs():
    versions = range(1, storage.FORMAT_VERSION + 1)
    assert {run.parent.name for run in RUNS} == {f"format_{version}" for version in versions}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_a_stored_run_keeps_its_settings_and_its_decisions(run):
    stored = json.loads((run / "config.json").read_text())
    del stored["format_version"]
    assert plain(dict(resolve(run, {}, lineage).settings)).items() >= stored.items()

    policy = Policy.load(run)
    for step in json.loads((run / "decisions.json").read_text()):
        decision = policy.decide(step.pop("observation"), step.pop("reward"))
        for field, expected in step.items():
            np.testing.assert_allclose(getattr(decision, field), expected, rtol=1e-3, atol=1e-4)
