"""Replay's observations in the backend's own memory. Without a GPU, that is the CPU's."""

import numpy as np
import optree
import pytest
from gymnasium import spaces

import exarl_lite
from exarl_lite.backend import interface as backend
from exarl_lite.data.buffers import on_device
from exarl_lite.data.buffers.on_device import parts_for_device
from tests import toy_envs
from tests.support import BRIEF, Rig, contents, spec_of


class Wide(toy_envs.Toy):
    observation_space = spaces.Dict(
        field=spaces.Box(0, 1, (300,)),
        pixels=spaces.Box(0, 255, (1100,), np.uint8),
        small=spaces.Box(0, 1, (2,)),
    )
    length = 7

    def observe(self):
        draw = self.np_random.random
        pixels = (255 * draw(1100)).astype(np.uint8)
        return {"field": draw(300, np.float32), "pixels": pixels, "small": draw(2, np.float32)}

    def reward(self, action):
        return float(action)


@pytest.fixture
def with_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(backend, "gpu_memory", lambda: size)


def test_only_large_parts_go_there_and_only_if_they_fit(with_memory):
    parts = spec_of(env_kwargs={"observations": Wide.observation_space}).env.parts
    for memory, expected in ((0, ()), (4 * 2300 * 10 - 1, ()), (4 * 2300 * 10, (0, 1))):
        with_memory(memory)
        assert parts_for_device(parts, 10) == expected


@pytest.mark.parametrize("model_type", ["MLP", "LSTM", "LRU"])
@pytest.mark.parametrize("prefetch", [False, True])
def test_batches_are_the_same_while_replay_grows_and_comes_round(
    with_memory, monkeypatch, model_type, prefetch
):
    monkeypatch.setattr(on_device, "_MOST_ROWS", 8)
    given = BRIEF | {"model_type": model_type, "prefetch": prefetch, "buffer_capacity": 200}
    given |= {"total_steps": 10, "trajectory_length": "auto" if model_type == "LRU" else 4}
    drawn = []
    for memory in (0, 1 << 30):
        with_memory(memory)
        rig = Rig(**given, agent="DQN", env=Wide)
        batches, first_capacity = rig.record_updates(), rig.buffer.store.capacity
        for rollouts in (1, 1, 2, 1, 14, 1):
            rig.feed(rollouts)
            rig.learner.learn()
        assert first_capacity < rig.buffer.store.capacity < rig.buffer.store.written
        in_numpy = [isinstance(x, np.ndarray) for x in batches[0].steps.observation]
        assert in_numpy == [not memory, not memory, True]
        drawn.append(optree.tree_leaves(batches))
    for usual, from_device in zip(*drawn, strict=True):
        np.testing.assert_array_equal(from_device, usual, strict=True)


@pytest.mark.slow
def test_a_resumed_run_learns_the_same(train, with_memory):
    found = []
    for memory in (0, 1 << 30):
        with_memory(memory)
        run_dir = train(**BRIEF | {"xla": True}, agent="DQN", env=Wide).run_dir
        exarl_lite.resume(run_dir, total_steps=128)
        found.append(contents(run_dir)["learner/weights"])
    np.testing.assert_allclose(*found, atol=1e-5)
