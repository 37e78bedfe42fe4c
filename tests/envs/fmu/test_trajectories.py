"""An FMU gives what FMPy's own simulation gives, or what arithmetic says."""

import numpy as np
import pytest

from tests.envs.fmu.models import for_model_exchange, rewritten

fmpy = pytest.importorskip("fmpy")
INTERFACES = pytest.mark.parametrize("interface", ["CoSimulation", "ModelExchange"])


def file_for(interface, path, folder):
    return path if interface == "CoSimulation" else for_model_exchange(path, folder)


def played(env, actions):
    env.reset(seed=0)
    return np.array([env.step(action)[0] for action in actions])


def by_fmpy(path, inputs, outputs, step, **options):
    """`inputs` has each input's value in each step. Returns the outputs at the end of each step."""
    steps = len(next(iter(inputs.values())))
    times = step * np.arange(steps + 1)
    columns = [("time", float), *((name, x.dtype, x.shape[1:]) for name, x in inputs.items())]
    signals = np.zeros(2 * steps, columns)
    signals["time"] = np.repeat(times, 2)[1:-1]
    for name, values in inputs.items():
        signals[name] = np.repeat(values, 2, axis=0)
    result = fmpy.simulate_fmu(
        path, stop_time=times[-1], output_interval=step, input=signals, output=outputs, **options
    )
    # At an event, the first row of a time is the one before the inputs change.
    rows = [np.flatnonzero(np.isclose(result["time"], time))[0] for time in times[1:]]
    return np.column_stack([result[name][rows].reshape(steps, -1) for name in outputs])


@INTERFACES
@pytest.mark.parametrize("version", [2, 3])
def test_feedthrough_passes_every_type_as_in_fmpy(
    fmu, reference_fmus, tmp_path, version, interface
):
    path = file_for(interface, reference_fmus / f"Feedthrough-fmi{version}.fmu", tmp_path)
    rng = np.random.default_rng(0)
    ranges = {"Float64_continuous": (-1, 1), "Float64_discrete": (-1, 1), "Int32": (-9, 9)}
    ranges |= {"Boolean": (0, 1), "Enumeration": (1, 2)}
    if version == 3:
        ranges |= {"Float32_continuous": (-1, 1), "Float32_discrete": (-1, 1)}
        ranges |= {f"Int{bits}": (-99, 99) for bits in (8, 16, 64)}
        ranges |= {f"UInt{bits}": (0, 99) for bits in (8, 16, 32, 64)}
    bounds = {f"{name}_input": ends for name, ends in ranges.items()}
    inputs = {
        name: rng.uniform(*ends, 8) if "Float" in name else rng.integers(*ends, 8, endpoint=True)
        for name, ends in bounds.items()
    }
    outputs = [f"{name}_output" for name in ranges]
    env = fmu(path, inputs=bounds, outputs=outputs, step=0.2, duration=1.6)
    actions = np.column_stack(list(inputs.values()))
    seen = played(env, actions)
    assert seen.tolist() == by_fmpy(path, inputs, outputs, 0.2).tolist()
    assert seen == pytest.approx(actions, rel=1e-6)


@INTERFACES
def test_state_space_with_arrays_follows_fmpy(fmu, reference_fmus, tmp_path, interface):
    path = file_for(interface, reference_fmus / "StateSpace-fmi3.fmu", tmp_path)
    a = [[-1, 2, 0], [-2, -1, 0.5], [0, 1, -3]]
    given = {"inputs": {"u": [-5, 5]}, "outputs": ["y", "der(x)"], "step": 0.5, "duration": 5}
    env = fmu(path, **given, parameters={"A": a})
    start = {"A": np.ravel(a), "u": [1, -2, 0.5]}
    result = fmpy.simulate_fmu(
        path, stop_time=5, output_interval=0.5, start_values=start, output=given["outputs"]
    )
    expected = np.hstack([result["y"], result["der(x)"]])[1:]
    assert played(env, [start["u"]] * 10) == pytest.approx(expected, abs=1e-12)
    assert env.metadata["action_names"] == ["u[1]", "u[2]", "u[3]"]
    assert env.metadata["observation_names"][2:4] == ["y[3]", "der(x)[1]"]


@INTERFACES
def test_structural_parameters_resize_the_arrays(fmu, changed_fmus, tmp_path, interface):
    """With A = -1 and B = C = 1 on the diagonal, each state is a lag of its input."""
    path = file_for(interface, changed_fmus / "StateSpace-fmi3.fmu", tmp_path)
    parameters = {"A": -np.eye(2), "D": 0, "A[2,2]": -2, "u": [0, 4], "m": 2, "n": 2, "r": 2}
    env = fmu(
        path, inputs={"u[1]": [0, 3]}, outputs=["y"], step=1, duration=2, parameters=parameters
    )
    first = 3 * (1 - np.exp(-1))
    expected = [[first, 2 * (1 - np.exp(-2))], [first * np.exp(-1), 2 * (1 - np.exp(-4))]]
    assert played(env, [[3], [0]]) == pytest.approx(np.array(expected), abs=2e-3)


def ball(fmu, path, folder):
    """It has no input of its own, so its coefficient of restitution is made one."""
    tunable = 'causality="parameter" variability="tunable"'
    as_input = 'causality="input" variability="discrete"'
    path = rewritten(path, folder / "ball.fmu", lambda xml: xml.replace(tunable, as_input))
    return fmu(path, inputs={"e": [0.5, 1]}, outputs=["h", "v"], step=0.1, duration=2), path


@INTERFACES
def test_a_model_of_fmi_3_terminates_its_episode(fmu, changed_fmus, tmp_path, interface):
    path = file_for(interface, changed_fmus / "BouncingBall-fmi3.fmu", tmp_path)
    (env := ball(fmu, path, tmp_path)[0]).reset()
    assert [env.step([0.8])[2] for _ in range(5)] == [False] * 4 + [True]  # it lands at 0.45 s


@INTERFACES
@pytest.mark.parametrize("version", [2, 3])
def test_the_ball_bounces_as_in_fmpy(fmu, reference_fmus, tmp_path, version, interface):
    path = file_for(interface, reference_fmus / f"BouncingBall-fmi{version}.fmu", tmp_path)
    env, path = ball(fmu, path, tmp_path)
    seen = played(env, [[0.8]] * 20)
    options = {"start_values": {"e": 0.8}, "record_events": False, "validate": False}
    result = fmpy.simulate_fmu(path, stop_time=2, output_interval=0.1, **options)
    assert seen == pytest.approx(np.column_stack([result["h"], result["v"]])[1:], abs=1e-9)
    # It lands after sqrt(2 / g) = 0.4515 s, at 4.429 m/s.
    assert seen[4, 1] == pytest.approx(0.8 * 4.429 - 9.81 * (0.5 - 0.4515), abs=0.03)


def test_the_heater_follows_fmpy_after_its_dead_time(fmu, builder, tmp_path):
    path, outputs = builder.build(tmp_path / "heater.fmu"), ["sensor.T", "sensor.flow", "outlet.T"]
    given = {"inputs": {"valve.command": [0, 1]}, "step": 5, "duration": 500}
    env = fmu(path, **given, outputs=outputs, parameters={"seed": 7})
    valve = np.random.default_rng(0).uniform(0, 1, 100)
    expected = by_fmpy(path, {"valve.command": valve}, outputs, 5, start_values={"seed": 7})
    assert played(env, valve).tolist() == expected.tolist()
    # 30 kg in the pipe take 16 to 27 s to pass, at 1.1 to 1.9 kg/s.
    differs = played(env, [0] * 6)[:, 2] != played(env, [1] * 6)[:, 2]
    assert not differs[:3].any() and differs[5]


def test_time_events_inside_a_step_and_at_its_end_are_met(tank, tank_file, tmp_path):
    env = tank(for_model_exchange(tank_file, tmp_path), outputs=["tank.level", "y[1]"])
    expected = [[1 + 2, 2], [0.5 + 5, 5], [0.5 + 7, 7], [0.5 + 10, 10]]
    assert played(env, [1, -0.5, 0, 0]) == pytest.approx(np.array(expected), abs=1e-4)


def test_an_action_becomes_the_nearest_value_that_its_input_can_hold(fmu, reference_fmus):
    kinds = ["Float64_continuous", "Int8", "UInt8", "Boolean", "Enumeration"]
    applied = []
    env = fmu(
        reference_fmus / "Feedthrough-fmi3.fmu",
        inputs={f"{kind}_input": [-500, 500] for kind in kinds},
        outputs=[f"{kind}_output" for kind in kinds],
        step=1,
        duration=2,
        reward_function=lambda observation, action, after: applied.append(action.tolist()) or 0,
    )
    seen = played(env, [[600, 2.6, -3, 0.4, 7], [0.25, -300, 1.2, 0.6, 1.4]])
    assert seen.tolist() == applied == [[500, 3, 0, 0, 2], [0.25, -128, 1, 1, 1]]
