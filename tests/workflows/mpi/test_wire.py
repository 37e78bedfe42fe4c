import keras
import numpy as np
import pytest

from exarl_lite.workflows.messages import Collect, Episode, Experience, Failure, Setup
from exarl_lite.workflows.mpi import wire
from tests import toy_envs
from tests.support import BRIEF, Rig


@pytest.fixture(scope="module")
def rig():
    return Rig(
        **BRIEF, agent="R2D2", env=toy_envs.AnySpaces, env_kwargs={"observations": "everything"}
    )


def test_arrays_arrive_with_their_values_shapes_and_types(rig):
    experience = Experience(rig.collect(), (Episode(3, -0.1, 2),))
    for message in (experience, Collect(rig.learner.snapshot(), 7)):
        received = wire.decode(wire.encode(message))
        assert type(received) is type(message)
        for got, sent in zip(*map(keras.tree.flatten, (received, message)), strict=True):
            np.testing.assert_array_equal(got, sent, strict=True)


def test_plain_records_arrive_equal(rig):
    for message in (Setup(rig.blueprint), Failure('["array", 0] \N{SNOWMAN}\n', True, False)):
        assert wire.decode(wire.encode(message)) == message


def test_an_image_travels_as_its_bytes():
    images = np.zeros((100, 84, 84), np.uint8)
    assert wire.encode((images,)).nbytes < images.size + 100


def test_only_known_records_are_built():
    text = b'["eval", "1"]'
    with pytest.raises(KeyError, match="eval"):
        wire.decode(np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8))
