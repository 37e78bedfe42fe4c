import pytest

from exarl_lite.workflows.messages import Evaluate
from tests import toy_envs
from tests.support import BRIEF, Rig


def evaluate(rig, target=None):
    return rig.actors[0].handle(Evaluate(rig.learner.snapshot(), target))


@pytest.mark.parametrize(
    ("lengths", "returns", "reached"),
    [
        ([1, 1], (1, 1), False),
        ([9, 9, 1, 1], (9, 9, 1, 1), False),
        ([9, 1, 6, 4], (9, 1, 6, 4), True),
    ],
)
def test_a_target_is_confirmed_on_a_second_batch(lengths, returns, reached):
    script = []

    class Scripted(toy_envs.Toy):
        def begin(self):
            self.length = script.pop(0) if script else 5

    rig = Rig(**BRIEF, env=Scripted)
    script += lengths
    assert evaluate(rig, target=5) == (returns, reached)


def test_evaluation_plays_new_episodes_and_leaves_training_as_it_was():
    rigs = [Rig(**BRIEF | {"eval_episodes": 5}, env=toy_envs.AnySpaces) for _ in range(2)]
    assert len({*evaluate(rigs[0]).returns, *evaluate(rigs[0]).returns}) == 10
    assert rigs[0].collect().reward.tolist() == rigs[1].collect().reward.tolist()


def test_evaluation_ends_an_env_that_never_would():
    assert evaluate(Rig(**BRIEF, env=toy_envs.Ones, eval_max_steps=30)).returns == (30, 30)
