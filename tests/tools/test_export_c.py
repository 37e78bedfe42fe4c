"""The C policy is the same function as `Policy`."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

from exarl_lite import Policy, UsageError
from exarl_lite.envs.observations import read_observation
from exarl_lite.run import assembly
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


class Exported:
    def __init__(self, folder, notes=(), **given):
        kwargs = {key: given.pop(key) for key in ("observations", "actions") if key in given}
        given["env_kwargs"] = given.get("env_kwargs", {}) | kwargs
        rig = Rig(**{"env": toy_envs.AnySpaces, **SMALL, **given}).scramble()
        assembly.save_policy(folder, rig.network, rig.learner.snapshot(), **dict(notes))
        export_run(folder, "c", folder)
        source = Path(__file__).with_name("play_policy.c")
        self.program = build("cc", folder / "play", *SANITIZERS, "-I.", "policy.c", source)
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
    lines, expected, sizes = [], [], c.spec.env.actions.sizes
    for seed in range(5):
        (observation, _), reward, ended, starts = c.env.reset(seed=seed), 9.0, False, True
        c.policy.reset()
        while not ended:
            mask = None
            if sizes and seed % 2:
                mask = np.concatenate([rng.permutation(n) < rng.integers(1, n + 1) for n in sizes])
            lines.append(c.line(starts, reward, observation, mask))
            expected.append(np.ravel(action := c.policy.act(observation, reward, mask)))
            observation, reward, ended, _, _ = c.env.step(action)
            starts, reward = False, reward * rng.choice([1, 100])  # beyond the clip, too
    played = c.run(lines)
    assert not played[:, 0].any()
    np.testing.assert_allclose(played[:, 1:], expected, rtol=2e-3, atol=2e-3)


@pytest.mark.slow
@settings(max_examples=30)
@given(MODELS, st.sampled_from(AGENTS))
@example(seen("window", window_layers=[3, 4], model_type="GRU"), AGENTS[-1])
@example(seen(spaces.Box(0, 255, (2, 20, 17), np.uint8), model_type="LSTM"), AGENTS[-2])
@example(seen(spaces.Box(0, 255, (2, 6, 7, 3), np.uint8)), AGENTS[-3])
@example(seen(spaces.Box(0, 1, (6, 7)), conv_layers=[[18, 3, 2]]), AGENTS[-3])
@example({"convert_action_type": "Discrete"}, {"agent": "DQN", "actions": "bounded"})
@example({"model_type": "Memory", "gamma": "auto"}, {"agent": "R2D2"})
@example({}, {"agent": f"{ROOT}/examples/qr_dqn.py:qr_dqn"})
@example({}, {"agent": "PPO", "actions": spaces.Box(-40, 40, (2, 2), np.int32)})
def test_any_model_plays_the_same_episodes(tmp_path_factory, model, agent):
    assert_same_episodes(tmp_path_factory.mktemp("policy"), **model | agent)


def test_a_model_with_everything_plays_the_same_episodes(tmp_path):
    model = {"model_type": "Memory", "window_layers": [3], "use_prev_reward": True}
    assert_same_episodes(tmp_path, **AGENTS[-2], observations="everything", **model)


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


def test_bad_input_is_reported_and_changes_nothing(tmp_path):
    space = spaces.Dict(action_mask=spaces.MultiBinary(3), level=spaces.Discrete(2))
    space["action_mask"].sample = lambda: np.ones(3, np.int8)
    c = Exported(tmp_path, observations=space, model_type="LSTM")
    bad = ["0 0 0 1 1 1 nan", "0 0 0 1 1 1 2", "0 0 inf 1 1 1 0", "0 0 0 0 0 0 1"]
    played = c.run(["1 0 0 0 0 1 0", *bad, "0 0 0 0 1 0 0", "0 1 0 0 1 0 0 1 0 0"])
    assert played.tolist() == [[0, 7], [1, 7], [1, 7], [1, 7], [2, 7], [0, 6], [0, 5]]
    with pytest.raises(UsageError, match=r"policy\.h exists already"):
        export_run(tmp_path, "c", tmp_path)


def test_custom_layers_are_refused(tmp_path):
    folder = Rig(model_type=f"{ROOT}/examples/custom_core.py:OneGateCell", **SMALL).save(tmp_path)
    with pytest.raises(
        UsageError, match=r"your own custom_core, .*OneGateCell\. Use --format onnx"
    ):
        export_run(folder, "c", tmp_path / "c")
    assert not (tmp_path / "c").exists()
