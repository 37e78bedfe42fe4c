"""What is refused or told about a run without an env before Keras is needed."""

import json

import pytest

from driver.main import main
from exarl_lite import UsageError
from tests.agents.offline.logged import COLUMNS, write_log
from tests.support import ROOT, flags, settings_of


@pytest.fixture
def given(tmp_path):
    return write_log(tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"demonstrations": None}, "Give the logs as demonstrations"),
        ({"agent": "SAC"}, "use --agent ModelBased"),
        ({"action_bounds": None}, "as action_bounds"),
        ({"action_bounds": [[0, 100], [0, 1]]}, "2 pairs, but the logs have 1"),
        ({"action_bounds": [100, 0]}, "low below high"),
        ({"teacher": "tests.agents.offline.logged:sluggish"}, "teacher needs an env"),
        ({"log_columns": COLUMNS | {"reward": None}}, "Give a reward_function"),
        ({"log_columns": COLUMNS | {"rewards": "r"}}, "has the key 'rewards'"),
        ({"limits": {"TI8": {"max": 1}}}, "limits names 'TI8'"),
        ({"set_points": {"TI8": 1}}, "The observation has TI1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cure(train, given, tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        train(**given | change)
    assert not list(tmp_path.glob("EXP*/RUN*"))


def test_a_log_of_a_few_steps_is_refused(train, tmp_path):
    with pytest.raises(UsageError, match="have 39 steps, too few"):
        train(**write_log(tmp_path / "log.csv", steps=40))


def test_an_env_whose_readings_are_in_another_order_is_refused_before_its_first_step(train):
    names = {"observation": ["concentration", "temperature"], "action": ["coolant"]}
    with pytest.raises(UsageError, match="temperature, concentration in that order"):
        train(agent="SAC", env=f"{ROOT}/examples/reactor.py:Reactor", log_columns=names)


def test_check_warns_if_a_trip_in_the_log_costs_less_than_going_on(given, tmp_path, capsys):
    header, *lines = (path := tmp_path / "log.csv").read_text().splitlines()
    tripped = [f"{x},{int(i % 120 == 5)}" for i, x in enumerate(lines) if not 5 < i % 120 < 40]
    path.write_text("\n".join([f"{header},trip", *tripped]))
    given |= {"log_columns": COLUMNS | {"terminated": "trip"}, "output": tmp_path / "check.json"}
    assert main(["check", *flags(**given)]) == 0
    assert "warning (early_end_pays)" in capsys.readouterr().out


@pytest.mark.parametrize("typed", ["0,100", "[0, 100]", "[[0, 100]]", [0, 100]])
def test_the_bounds_of_one_action_may_be_written_in_any_usual_way(given, typed):
    assert settings_of(**given | {"action_bounds": typed}).action_bounds == ((0, 100),)


@pytest.mark.parametrize("dither", [0, 0.05])
def test_check_says_beforehand_whether_the_log_can_show_what_the_action_does(
    tmp_path, capsys, dither
):
    given = write_log(tmp_path / "log.csv", dither=dither)
    (config := tmp_path / "plant.json").write_text(json.dumps(given))
    assert main(["check", *flags(config=config, output=tmp_path / "check.json")]) == 0
    report, printed = json.loads((tmp_path / "check.json").read_text()), capsys.readouterr().out
    assert report["log_steps"] == 30 * 39 and report["simulator_steps"] == 0
    assert (
        len(report["findings"])
        == (not dither)
        == ("add a dither to HV1" in " ".join(printed.split()))
    )
    assert report["log_excitation"]["HV1"]["size"] == pytest.approx(dither, abs=0.005)
