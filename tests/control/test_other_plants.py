"""Training on a range of plants, and scoring on plants that differ from the simulator."""

import json

import numpy as np
import pytest

import exarl_lite
from driver.main import main
from exarl_lite import UsageError
from tests.control.plants import NAME, QUICK, Heater, Team, heaters
from tests.support import episodes_without_times, real_learner

pytestmark = pytest.mark.stand_in


@pytest.mark.parametrize("env", [Heater, Team])
def test_each_training_episode_draws_its_arguments_and_evaluation_does_not(train, env):
    def run(**more):
        built = []
        kwargs = {
            "log": lambda x: built.append((x.gain, x.load % 4, x.steps)),
            "shift": {"other": 1},
        }
        ranges = {"gain": [1, 2], "shift.load": [0.5, 0.6], "steps": {"choices": [3, 4]}}
        result = train(**QUICK | {"env": env}, env_kwargs=kwargs, env_ranges=ranges, **more)
        return built, episodes_without_times(result.run_dir)

    built, episodes = run()
    drawn = {x for x in built if x[2] != 8}
    assert len(drawn) >= len(episodes) > 6 and {*built} - drawn == {(1, 0, 8)}
    assert all(1 < gain < 2 and 0.5 < load < 0.6 for gain, load, _ in drawn)
    assert {x["length"] for x in episodes} == {"3", "4"}
    assert run() == (built, episodes) != run(seed=1)


def test_an_env_in_a_process_of_its_own_draws_too(train):
    run = train(
        **QUICK | {"env": f"{NAME}:Apart"}, env_ranges={"steps": {"choices": [2, 3]}}
    ).run_dir
    assert {x["length"] for x in episodes_without_times(run)} == {"2", "3"}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"env_ranges": {"gian": [0, 1]}}, "env_ranges drew.*gian"),
        ({"env_ranges": {"gain": [2, 1]}}, "low, high"),
        ({"env_ranges": {"gain": [1, 2, 3]}}, "choices"),
        ({"env_ranges": {"gain": {"choices": []}}}, "choices"),
        ({"env_ranges": {"gain.x": [0, 1]}, "env_kwargs": {"gain": 1}}, "no object"),
        ({"env_ranges": {"gain": [1, 2]}, "env": heaters}, "vector env"),
    ],
)
def test_ranges_that_cannot_be_drawn_are_refused(train, given, words):
    with pytest.raises(UsageError, match=words):
        train(**QUICK | given)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    given = {"baseline": f"{NAME}:feedforward", "limits": {"wall": {"max": 330}}}
    given |= {"env_ranges": {"load": [0, 1]}, "set_points": {"temperature": "wanted"}}
    with real_learner():
        return exarl_lite.train(
            **QUICK, **given, output_dir=tmp_path_factory.mktemp("run"), quiet=True
        ).run_dir


def report(run, folder, *words, status=0):
    assert (
        main(["robustness", str(run), "--episodes", "3", "--output", str(folder), *words]) == status
    )
    return json.loads((folder / "robustness.json").read_text()) if not status else None


def test_each_change_is_played_by_both_on_the_same_episodes_with_the_worst_first(
    run, tmp_path, capsys
):
    cases = report(run, tmp_path, "--vary", "gain=1,0.5", "--vary=shift.load=60,2", "--delay", "0")
    by_case = {(x["name"], x["value"]): x for x in cases}
    assert by_case.keys() == {
        ("gain", 1),
        ("gain", 0.5),
        ("shift.load", 60),
        ("shift.load", 2),
        ("delay", 0),
    }
    assert cases[0]["value"] == 60 and [x["return"] for x in cases] == sorted(
        x["return"] for x in cases
    )
    assert cases[0]["violations"] == {"wall": 1} and cases[0]["unfamiliar"] == 7 / 8
    assert by_case["gain", 1]["returns"] == by_case["delay", 0]["returns"]
    said = capsys.readouterr().out
    assert "The worst case is shift.load 60" in said and "It breaks a limit" in said
    assert (tmp_path / "robustness.png").stat().st_size > 10_000
    assert (
        main(
            [
                "evaluate",
                str(run),
                "--episodes",
                "3",
                "--env_kwargs",
                '{"gain": 0.5}',
                "--output",
                str(tmp_path / "s.json"),
            ]
        )
        == 0
    )
    scores, own = json.loads((tmp_path / "s.json").read_text()), by_case["gain", 0.5]
    assert (own["returns"], own["baseline_return"]) == (
        scores["returns"],
        scores["baseline_return"],
    )


class Listening:
    heard = []  # noqa: RUF012

    def act(self, observation, reward):
        self.heard.append(observation)
        return [310.0]


def test_a_controller_gets_the_late_and_the_noisy_readings_too(run, tmp_path):
    def heard(*words):
        Listening.heard.clear()
        report(run, tmp_path, "--baseline", f"{__name__}:Listening", *words)
        return np.array(Listening.heard[-24:])

    late, exact, noisy = heard("--delay", "2"), heard("--noise", "0"), heard("--noise", "0.5")
    assert late[:5, 0].tolist() == [300, 300, 300, 305, 307.5]
    spread = 1 / np.load(run / "policy/weights.npz")["observation/scale"][0]
    assert np.std(noisy[:, 0] - exact[:, 0]) == pytest.approx(0.5 * spread, rel=0.35)
    assert (noisy[:, 1] == exact[:, 1]).all()  # a set point is no sensor


def test_with_no_flags_it_tries_noise_delay_and_the_ends_of_the_ranges(run, tmp_path):
    assert {(x["name"], x["value"]) for x in report(run, tmp_path)} == {
        *(("load", x) for x in (0, 1)),
        *(("noise", x) for x in (0, 0.05, 0.1)),
        *(("delay", x) for x in (0, 1, 2)),
    }


def test_a_budget_keeps_the_cases_that_are_complete(run, tmp_path, capsys):
    cases = report(run, tmp_path, "--vary", "gain=1,2,3", "--step_budget", "110")
    assert (
        len(cases) == 2
        and "step_budget ran out before these cases were done: gain 3" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    "words",
    [
        "--vary gain",
        "--vary gain=",
        "--vary gain=1 --vary gian=1",
        "--noise -1",
        "--delay 0.5",
        "--noise x",
    ],
)
def test_a_wrong_flag_is_refused_before_any_episode(run, tmp_path, capsys, words):
    report(run, tmp_path, *words.split(), status=2)
    assert "Playing" not in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_another_file_of_the_reports_name_is_kept(run, tmp_path):
    (tmp_path / "robustness.json").write_text("{}")
    report(run, tmp_path, status=2)
    assert (tmp_path / "robustness.json").read_text() == "{}"


def test_an_episodes_plot_has_names_set_points_limits_and_the_baseline(run, tmp_path):
    record, picture = str(tmp_path / "e.npz"), tmp_path / "e.svg"
    assert main(["evaluate", str(run), "--episodes", "1", "--record", record]) == 0
    assert main(["plot", record, "--output", str(picture)]) == 0
    labels = (
        "temperature",
        "power",
        "info: wall",
        "set point",
        "limit",
        "baseline",
        "policy",
        "wanted",
    )
    assert [f"<!-- {x} -->" in picture.read_text() for x in labels] == [True] * 7 + [False]
