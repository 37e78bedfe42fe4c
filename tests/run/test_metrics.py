"""An algorithm's own metrics, from its loss to `metrics.csv`, TensorBoard and callbacks."""

import dataclasses
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import exarl_lite
from exarl_lite import UsageError
from tests.agents import algorithms
from tests.support import BRIEF, ROOT, rows

LATE = BRIEF | {"agent": f"{ROOT}/examples/qr_dqn.py:qr_dqn", "quantiles": 3, "eval_episodes": 0}
LATE |= {"min_replay_size": 2100, "total_steps": 2200}  # so two rows come before any update


def test_a_metric_that_first_comes_late_gets_a_column_and_the_others_stay(train):
    events = []
    run_dir = train(**LATE, callbacks=events.append).run_dir
    first, _, last = rows(run_dir / "metrics.csv")
    assert list(first)[:5] == ["env_steps", "updates", "seconds", "loss", "gradient_norm"]
    assert (first["quantile_spread"], first["entropy"], last["entropy"]) == ("", "", "")
    assert float(first["epsilon"]) == 1 and float(last["quantile_spread"]) > 0

    values = [event.values for event in events if event.kind == "metrics"][-1]
    assert values["quantile_spread"] == float(last["quantile_spread"])
    (point,) = (
        EventAccumulator(str(run_dir / "tensorboard")).Reload().Scalars("learning/quantile_spread")
    )
    assert point.value == pytest.approx(values["quantile_spread"], rel=1e-5)


@pytest.mark.slow
def test_a_checkpoint_from_before_the_column_cuts_the_log_at_a_whole_row(train, tmp_path):
    run_dir = train(**LATE | {"total_steps": 2048}).run_dir
    before = rows(run_dir / "metrics.csv")
    shutil.copytree(run_dir / "checkpoint", tmp_path / "kept")
    exarl_lite.resume(run_dir, total_steps=2300)
    shutil.rmtree(run_dir / "checkpoint")  # as if it had been killed before the next one
    shutil.copytree(tmp_path / "kept", run_dir / "checkpoint")
    exarl_lite.resume(run_dir, total_steps=2200)

    *kept, last = rows(run_dir / "metrics.csv")
    assert kept == [row | {"quantile_spread": ""} for row in before]
    assert last["env_steps"] == "2208" and float(last["quantile_spread"]) > 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *(
            (name, f"metric {name}, but that name is taken")
            for name in ("seconds", "critic_loss", "noise")
        ),
        *((name, "must begin with a letter") for name in ("=1+1", "a\nb", 3)),
    ],
)
@pytest.mark.slow
def test_a_name_that_cannot_be_a_column_is_refused(train, monkeypatch, name, message):
    losses = algorithms.td3.losses | {"actor": lambda *x: algorithms.actor_loss(*x) | {name: 1}}
    monkeypatch.setattr(algorithms, "td3", dataclasses.replace(algorithms.td3, losses=losses))
    with pytest.raises(UsageError, match=message):
        train(**BRIEF, agent="tests.agents.algorithms:td3", env="Pendulum-v1")
