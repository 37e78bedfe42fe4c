"""Every export keeps the rate limit, the residual's bound and the integrals, as `Policy` does."""

from pathlib import Path

import numpy as np
import pytest

from exarl_lite import Policy
from exarl_lite.tools.export.command import export_run
from tests.compilers import SANITIZERS, build, output_of
from tests.control.plants import QUICK, feedforward
from tests.support import Rig
from tests.tools.test_export import FORMATS

RATE, REACH = 1.5, 2.0
CASES = {
    "rate": {"action_rate_limit": RATE, "set_points": {"temperature": "wanted"}},
    "residual": {
        "residual": REACH / 10,
        "teacher": feedforward,
        "set_points": {"temperature": 301},
    },
    "both": {
        "residual": REACH / 10,
        "teacher": feedforward,
        "action_rate_limit": RATE,
        "agent": "PPO",
    },
    "neither": {},
}
CASES["all"] = CASES["residual"] | CASES["rate"]


def saved(folder, case):
    rig = Rig(**QUICK | {"model_type": "History", "use_prev_action": True} | CASES[case])
    rig.scramble()
    for _ in range(45):  # enough steps for a forecast
        rig.learner.shared.normalizer.update_inputs([rig.collect()])
    assert rig.learner.shared.normalizer.get("forecast/known")
    rig.learner.shared.normalizer.set("forecast/error", [2, 3])  # so that some random steps fit it
    if "set_points" in CASES[case]:
        rig.learner.shared.normalizer.set("set_points/speed", [0.4])
    return Policy.load(rig.save(folder))


def random_steps(count, calls=("s", "a", "r")):
    rng = np.random.default_rng(0)
    letters = rng.choice(["s", *calls], count, p=[0.93, *np.full(len(calls), 0.07 / len(calls))])
    readings = 300 + rng.normal(size=(count, 2)) * rng.choice(
        [1, 3, 30], (count, 1), p=[0.6, 0.35, 0.05]
    )
    return (
        letters,
        readings.astype(np.float32),
        rng.uniform(288, 312, (count, 1)).astype(np.float32),
    )


def in_python(policy, case, steps):
    results = []
    for letter, reading, action in zip(*steps, strict=True):
        if letter == "s":
            own = policy.act(reading, base_action=action if "residual" in CASES[case] else None)
            results.append([3 * policy.unfamiliar, own[0]])
        else:
            policy.reset() if letter == "r" else policy.applied(action)
    return np.array(results, float)


@pytest.mark.parametrize(
    ("case", "count", "flags"),
    [
        *((case, 2000, SANITIZERS) for case in CASES if case != "all"),
        pytest.param("all", 105_000, ["-Ofast"], marks=pytest.mark.slow),
    ],
)
def test_c_never_passes_a_bound_and_agrees_with_python(tmp_path, case, count, flags):
    policy, steps = saved(tmp_path, case), random_steps(count)
    export_run(tmp_path, "c", tmp_path)
    source = Path(__file__).with_name("play_control.c")
    program = build("cc", tmp_path / "play", *flags, "-I.", "policy.c", source)
    lines = (f"{x} {y[0]:.9g} {y[1]:.9g} {z[0]:.9g}" for x, y, z in zip(*steps, strict=True))
    played = np.array(output_of(program, given="\n".join(lines)).split(), float).reshape(-1, 2)
    expected = in_python(policy, case, steps)
    assert (
        played[:, 0].tolist() == expected[:, 0].tolist() and 0.02 < played[:, 0].mean() / 3 < 0.95
    )
    np.testing.assert_allclose(played[:, 1], expected[:, 1], atol=2e-3)

    letters, given = steps[0], steps[2][:, 0].clip(290, 310).astype(float)
    for actions in (played[:, 1], expected[:, 1]):
        stands = np.where(letters == "r", np.nan, given)
        stands[letters == "s"] = actions
        if "action_rate_limit" in CASES[case]:
            assert 0.99 * RATE < np.nanmax(abs(np.diff(stands))[letters[1:] == "s"]) <= RATE
        if "residual" in CASES[case]:
            # Where both cannot hold, the action is as near to the teacher's as its rate allows.
            apart = np.nan_to_num(abs(given - np.append(np.nan, stands[:-1])))
            can_hold = (apart < 0.999 * (RATE + REACH)) | ("action_rate_limit" not in CASES[case])
            assert 0.9 * REACH < abs(stands - given)[(letters == "s") & can_hold].max() <= REACH
    assert "#define POLICY_READING_WANTED 1" in (tmp_path / "policy.h").read_text()


@pytest.mark.parametrize(
    ("case", "form"),
    [
        ("rate", "onnx"),
        ("residual", "keras"),
        pytest.param("both", "saved_model", marks=pytest.mark.slow),
        pytest.param("residual", "onnx", marks=pytest.mark.slow),
        pytest.param("rate", "keras", marks=pytest.mark.slow),
    ],
)
def test_the_other_exports_agree_with_python(tmp_path, case, form):
    policy, steps, (name, runner) = saved(tmp_path, case), random_steps(60, ["r"]), FORMATS[form]
    export_run(tmp_path, form, tmp_path / name)
    inputs, run = runner(tmp_path / name)
    state = zeros = {x: np.zeros((1, *shape), kind) for x, (shape, kind) in inputs.items()}
    results = []
    for letter, reading, action in zip(*steps, strict=True):
        if letter == "r":
            state = zeros
            continue
        given = {"observation": reading[None], "base_action": action[None]}
        outputs = run({x: given.get(x, state[x]) for x in inputs})
        state = {x: np.asarray(outputs.get(f"next_{x}", 0)) for x in inputs}
        results.append([3 * bool(outputs["unfamiliar"][0]), float(outputs["action"][0, 0])])
    np.testing.assert_allclose(results, in_python(policy, case, steps), atol=2e-3)


def test_fortran_can_say_what_was_applied(tmp_path):
    saved(tmp_path, "rate")
    export_run(tmp_path, "c", tmp_path)
    (tmp_path / "main.f90").write_text("""
program main
  use policy
  type(policy_state) :: state
  real :: action(1) = 291
  integer :: told, status
  told = policy_applied(state, action)
  status = policy_act(state, [0.0, 300.0], 0.0, action=action)
  print *, told, status == POLICY_UNFAMILIAR, abs(action(1) - 291) <= 1.5
end program
""")
    build("cc", tmp_path / "policy.o", "-c", "policy.c")
    program = build("gfortran", tmp_path / "main", "policy_module.f90", "main.f90", "policy.o")
    assert output_of(program).split() == ["0", "T", "T"]
