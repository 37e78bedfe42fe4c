"""The C policy is the same function as `Policy`."""

import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

from exarl_lite import Policy, UsageError
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.observations import read_observation
from exarl_lite.policy import policy_files
from exarl_lite.tools.export.command import export_run
from tests import toy_envs
from tests.compilers import SANITIZERS, build, output_of
from tests.models.test_networks import WIDTHS, seen
from tests.support import ROOT, SMALL, Rig

AGENTS = [
    *({"agent": x, "actions": y} for x in ("DQN", "PPO") for y in list(toy_envs.ACTIONS)[:3]),
    {"agent": "PPO", "actions": "box"},
    *({"agent": x, "actions": "bounded"} for x in ("SAC", "TD3")),
]
MODELS = st.fixed_dictionaries(
    {
        "model_type": st.sampled_from(["MLP", "LSTM", "GRU", "LRU", "Attention", "Memory"]),
        "observations": st.sampled_from(list(toy_envs.SPACES)),
        "dense": WIDTHS,
        "lstm_layers": st.sampled_from([[4], [18], [6, 4]]),
        "head_dense": WIDTHS,
        "activation": st.sampled_from(["relu", "tanh", "elu", "sigmoid", "linear"]),
        "memory_length": st.integers(1, 5),
        "dropout": st.sampled_from([0, 0.5]),
        **dict.fromkeys(
            ["batch_norm", "layer_norm", "dueling", "use_prev_action", "use_prev_reward"],
            st.booleans(),
        ),
        "normalize_observations": st.booleans(),
    }
)

SLOTS = {"model_type": "Memory", "actions": "multi_discrete"}

IN_FORTRAN = """
program main
  use, intrinsic :: iso_c_binding
  use policy
  type(policy_state) :: state
  real(POLICY_OBSERVATION_KIND) :: image(3, 24, 24) = 9
  real(POLICY_ACTION_KIND) :: action(1)
  integer(c_int8_t) :: masks(3, 3) = reshape(int([1, 0, 0, 0, 0, 1, 0, 0, 0], c_int8_t), [3, 3])
  integer :: i, status
  status = policy_act(state, image, 0.0, action=action)
  print *, status, action
  do i = 1, 3
    status = policy_act(state, image, 0.0, masks(:, i), action)
    print *, status, action
  end do
end program
"""


class Exported:
    def __init__(self, folder, notes=(), flags=SANITIZERS, **given):
        kwargs = {key: given.pop(key) for key in ("observations", "actions") if key in given}
        given["env_kwargs"] = given.get("env_kwargs", {}) | kwargs
        rig = Rig(**{"env": toy_envs.AnySpaces, **SMALL, **given}).scramble()
        policy_files.save_policy(folder, rig.network, rig.learner.snapshot(), **dict(notes))
        export_run(folder, "c", folder)
        source = Path(__file__).with_name("play_policy.c")
        self.program = build("cc", folder / "play", *flags, "-I.", "policy.c", source)
        self.policy, self.spec = Policy.load(folder), rig.blueprint.spec
        self.env = rig.settings.env(**rig.settings.env_kwargs)

    def line(self, starts, reward, observation, mask=None):
        parts = read_observation(self.spec.env.parts, observation)
        numbers = [x for part in parts for x in np.ravel(part).tolist()]
        masks = [] if mask is None else list(map(int, mask))
        return " ".join(map(str, [int(starts), int(mask is not None), reward, *numbers, *masks]))

    def run(self, lines):
        """The status, and then the action, of each step."""
        printed = output_of(self.program, given="\n".join(lines))
        return np.array([line.split() for line in printed.splitlines()], float)


def assert_same_episodes(folder, **given):
    c, rng = Exported(folder, **given), np.random.default_rng(0)
    lines, expected, statuses, sizes = [], [], [], c.spec.env.actions.sizes
    for seed in range(5):
        (observation, _), reward, ended, starts = c.env.reset(seed=seed), 9.0, False, True
        c.policy.reset()
        while not ended:
            mask = None
            if sizes and seed % 2:
                mask = np.concatenate([rng.permutation(n) < rng.integers(1, n + 1) for n in sizes])
            lines.append(c.line(starts, reward, observation, mask))
            action = c.policy.act(observation, reward, mask)
            statuses.append(3 * c.policy.unfamiliar)
            expected.append(np.ravel(Actions(c.spec.env.actions).flat(action)))
            observation, reward, ended, _, _ = c.env.step(action)
            starts, reward = False, reward * rng.choice([1, 100])  # beyond the clip, too
    played = c.run(lines)
    assert played[:, 0].tolist() == statuses
    middle = Actions(c.spec.env.actions).affine[0]
    np.testing.assert_allclose(played[:, 1:] - middle, expected - middle, rtol=2e-3, atol=2e-3)
    return c


@pytest.mark.slow
@settings(max_examples=30)
@given(MODELS, st.sampled_from(AGENTS))
@example(seen("window", window_layers=[3, 4], model_type="GRU"), AGENTS[-1])
@example(seen(spaces.Box(0, 255, (2, 20, 17), np.uint8), model_type="LSTM"), AGENTS[-2])
@example(seen(spaces.Box(0, 255, (2, 6, 7, 3), np.uint8)), AGENTS[-3])
@example(seen(spaces.Box(0, 1, (6, 7)), conv_layers=[[18, 3, 2]]), AGENTS[-3])
@example({"convert_action_type": "Discrete"}, {"agent": "DQN", "actions": "bounded"})
@example(seen("dict", model_type="History", memory_length=7, use_prev_reward=True), AGENTS[-1])
@example(seen("scalar", model_type="History", memory_length=1), AGENTS[0])
@example({"model_type": "Memory", "gamma": "auto"}, {"agent": "R2D2"})
@example({}, {"agent": f"{ROOT}/examples/qr_dqn.py:qr_dqn"})
@example(SLOTS, {"agent": f"{ROOT}/examples/qr_dqn.py:qr_dqn"})
@example(SLOTS, {"agent": "PPO", "actions": spaces.Discrete(20)})
@example(SLOTS, {"agent": "DQN", "actions": spaces.MultiDiscrete([40, 30])})
@example({}, {"agent": "PPO", "actions": spaces.Box(-40, 40, (2, 2), np.int32)})
def test_any_model_plays_the_same_episodes(tmp_path_factory, model, agent):
    assert_same_episodes(tmp_path_factory.mktemp("policy"), **model | agent)


def test_a_model_with_everything_plays_the_same_episodes(tmp_path):
    model = {"model_type": "Memory", "window_layers": [3], "use_prev_reward": True}
    assert_same_episodes(tmp_path, **AGENTS[-2], observations="everything", **model)


def test_a_joint_head_with_slots_plays_the_same_episodes(tmp_path):
    spec = assert_same_episodes(tmp_path, agent="R2D2", **SLOTS).spec
    assert spec.joint
    assert spec.slots


@pytest.mark.slow
@pytest.mark.parametrize("agent", [AGENTS[1], AGENTS[4], *AGENTS[-3:]], ids=lambda x: x["agent"])
def test_a_policy_that_samples_draws_from_the_same_distribution(tmp_path, agent):
    c, count = Exported(tmp_path, {"samples": 1, "epsilon": 0.4}, **agent), 4000
    observation, _ = c.env.reset(seed=0)
    drawn = c.run([c.line(True, 0, observation)] * count)[:, 1:]
    c.policy.reset(seed=0)
    expected = np.array(
        c.policy.act_batch([observation] * count, c.policy.initial_state(count)).action
    )
    spread = expected.std(axis=0)
    assert spread.max() > 0.05
    assert (abs(drawn.mean(axis=0) - expected.mean(axis=0)) <= 0.1 * spread + 1e-3).all()
    assert (abs(drawn.std(axis=0) - spread) <= 0.15 * spread + 1e-3).all()


@pytest.mark.parametrize("flags", [SANITIZERS, ["-Ofast"]], ids=["plain", "Ofast"])
def test_bad_input_is_reported_and_changes_nothing(tmp_path, flags):
    space = spaces.Dict(action_mask=spaces.MultiBinary(3), level=spaces.Discrete(2))
    space["action_mask"].sample = lambda: np.ones(3, np.int8)
    c = Exported(tmp_path, flags=flags, observations=space, model_type="LSTM")
    bad = ["0 0 0 1 1 1 nan", "0 0 0 1 1 1 2", "0 0 inf 1 1 1 0", "0 0 0 0 0 0 1"]
    played = c.run(["1 0 0 0 0 1 0", *bad, "0 0 0 0 1 0 0", "0 1 0 0 1 0 0 1 0 0"])
    assert played.tolist() == [[0, 7], [1, 7], [1, 7], [1, 7], [2, 7], [0, 6], [0, 5]]
    with pytest.raises(UsageError, match=r"policy\.h exists already"):
        export_run(tmp_path, "c", tmp_path)


def test_a_mask_in_the_observation_may_have_the_form_of_the_actions(tmp_path):
    actions = spaces.Dict(mode=spaces.Discrete(3), on=spaces.MultiBinary(2))
    mask = spaces.Dict(mode=spaces.MultiBinary(3), on=spaces.MultiDiscrete([3, 3]))
    mask["mode"].sample = lambda: np.ones(3, np.int8)
    space = spaces.Dict(action_mask=mask)
    c = Exported(tmp_path, flags=(), agent="PPO", observations=space, actions=actions)
    played = c.run(["1 0 0 0 0 1 1 0", "1 0 0 1 0 0 0 1"])
    assert played.tolist() == [[0, 2, 1, 0], [0, 0, 0, 1]]


def test_fine_values_are_doubles_and_floats_in_their_place_do_not_compile(tmp_path):
    model = {"agent": "PPO", "model_type": "Attention", **toy_envs.FINE_SPACES}
    c = assert_same_episodes(tmp_path, flags=["-O2", "-ffast-math"], **model)
    header = (tmp_path / "policy.h").read_text()
    assert "const double *observation" in header and "double *action" in header
    assert "2 to 2: action.tuner (1,)" in header
    lines = [f"1 0 0 {value} 0 0 0" for value in ("nan", "-inf", "1e39", "1.3e9")]
    assert c.run(lines)[:, 0].tolist() == [1, 1, 1, 3]  # the last is only unfamiliar
    call = "policy_act(0, (float *)0, 0, 0, (double *)0)"
    (tmp_path / "old.c").write_text(f'#include "policy.h"\nint main(void) {{ return {call}; }}')
    with pytest.raises(AssertionError, match="observation_must_be_double"):
        build("cc", tmp_path / "old.o", "-w", "-c", "old.c")


def test_a_float64_box_of_ordinary_values_is_still_read_as_floats(tmp_path):
    space = spaces.Box(np.array([300, 101325.0]), np.array([400, 101325.0]), dtype=np.float64)
    actions = spaces.Box(280, 320, (1,), np.float64)
    assert_same_episodes(tmp_path, flags=(), agent="PPO", observations=space, actions=actions)
    assert "double" not in (tmp_path / "policy.h").read_text()


def test_the_header_states_the_stack_and_the_module_is_fortran_2003(tmp_path):
    image = spaces.Box(0, 255, (24, 24, 3), np.uint8)
    c = Exported(tmp_path, flags=(), observations=image, agent="PPO")
    stated = int(re.search(r"POLICY_STACK_BYTES (\d+)", (tmp_path / "policy.h").read_text())[1])
    for level in ("-O0", "-O2"):
        build("cc", tmp_path / "policy.o", level, "-fstack-usage", "-c", "policy.c")
        frames = (tmp_path / "policy.su").read_text().splitlines()
        used = sum(int(line.split()[-2]) for line in frames)
        assert 24 * 24 * 3 * 4 < used <= stated < 2 * used

    (tmp_path / "main.f90").write_text(IN_FORTRAN)
    sources = ["policy_module.f90", "main.f90", "policy.o"]
    program = build("gfortran", tmp_path / "main", "-std=f2003", *sources)
    free = c.policy.act(np.full(image.shape, 9))
    assert list(map(float, output_of(program).split())) == [0, free, 0, 5, 0, 7, 2, 7]


def test_custom_layers_are_refused(tmp_path):
    folder = Rig(model_type=f"{ROOT}/examples/custom_core.py:OneGateCell", **SMALL).save(tmp_path)
    with pytest.raises(
        UsageError, match=r"your own custom_core, .*OneGateCell\. Use --format onnx"
    ):
        export_run(folder, "c", tmp_path / "c")
    assert not (tmp_path / "c").exists()
