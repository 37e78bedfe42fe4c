"""The placeholders in a solver's command."""

import socket

import numpy as np
import pytest

from exarl_lite import Solver, UsageError
from exarl_lite.envs.solver.command import Command

OWN = {"copy": "3", "folder": "/scratch/3", "host": "node7"}


def filled(*words, **parameters):
    return Command(words, parameters).filled(OWN)


def test_the_solver_gets_each_value_as_one_word_that_nothing_has_read(solver, noting, monkeypatch):
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)
    text = "two words; $(true) * '{copy}' \\1"
    solver(*noting("{case}", "--gain={gain}", "{host}"), parameters={"case": text, "gain": 2})
    assert noting.starts() == [[text, "--gain=2", socket.gethostname()]]


@pytest.mark.parametrize("number", [0.1 + 0.2, 1 / 3, 1e-300, -1.5e22, np.float64(2) ** 0.5])
def test_a_float_loses_no_digit(number):
    assert float(*filled("{x}", x=number)) == number


def test_other_values_are_written_as_in_json():
    values = {"a": 2**70, "b": True, "c": np.int32(-4), "d": np.float32(0.5)}
    assert filled("{a} {b} {c} {d}", **values) == ["1180591620717411303424 true -4 0.5"]


@pytest.mark.parametrize(
    "word",
    [
        *("{print}", "BEGIN {x = 1} {print $1}", "{}", "{a,b}", "{1..4}", "{0}", "{{.Id}}"),
        *("${copy} ${folder:-.} ${HOST}", '{"copy": {"host": 1}}', "f() { copy; }"),
    ],
)
def test_the_braces_of_scripts_and_json_stay_without_a_word(word):
    command = Command([word], None)
    assert command.filled(OWN) == [word] and not list(command.notices())


def test_a_placeholder_works_inside_a_script_or_json():
    assert filled("$(({copy} * 2))", '{"a":{"b":{x}}}', x=1) == ["$((3 * 2))", '{"a":{"b":1}}']


def test_double_braces_pass_a_placeholders_name_on_and_are_otherwise_left():
    assert filled("{{copy}} {{hosts}} {{step}}") == ["{copy} {hosts} {{step}}"]


def test_an_unknown_name_is_passed_on_with_one_notice(solver, noting, capsys):
    for _ in range(2):
        solver(*noting("out_{cost}.vtk")).close()
    assert noting.starts() == [["out_{cost}.vtk"]] * 2
    assert capsys.readouterr().err.count("holds {cost}, which the solver gets as it is") == 1


@pytest.mark.parametrize(
    ("word", "parameters", "message"),
    [
        ("{cpoy}", None, r"holds {cpoy}. Did you mean {copy}\? .* write {{cpoy}}"),
        ("-H={hosts}", None, "Did you mean {host}"),
        ("{Folder}/out", None, "Did you mean {folder}"),
        ("{gain} {gian}", {"gain": 1}, "Did you mean {gain}"),
        ("{copy*2}", None, "a placeholder is only a name"),
        ("run{copy:03d}", None, "a placeholder is only a name"),
        ("{kp}", {"gain": 1}, "has no {gain}, so the solver would not get it. It holds {kp}"),
        ("${gain}", {"gain": 1}, "has no {gain}"),
        ("{copy}", {"copy": 1}, "fills in {copy} itself"),
        ("{a b}", {"a b": 1}, "needs a name of letters"),
        ("{gain}", {"gain": [1, 2]}, r"gain must be a finite number.* but is \[1, 2\]"),
        ("{gain}", {"gain": float("nan")}, "gain must be a finite number"),
        ("{gain}", ["gain"], "must be names with values"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(tmp_path, word, parameters, message):
    with pytest.raises(UsageError, match=message):
        Solver(["true", word], parameters=parameters, logs=tmp_path / "logs")
    assert not list(tmp_path.iterdir())
