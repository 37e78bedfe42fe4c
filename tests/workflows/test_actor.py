import pytest

from exarl_lite.workflows.messages import Collect, Grant
from tests import toy_envs
from tests.support import BRIEF, Rig


def test_evaluation_leaves_training_as_it_was():
    rigs = [Rig(**BRIEF, env=toy_envs.AnySpaces) for _ in range(2)]
    assert len({x.episode_return for x in rigs[0].evaluate(range(10))}) == 10
    assert rigs[0].collect().reward.tolist() == rigs[1].collect().reward.tolist()


def test_evaluation_in_pieces_gives_the_same_episodes():
    rig = Rig(**BRIEF, env=toy_envs.AnySpaces, model_type="LSTM")
    assert rig.evaluate(range(5), piece=3) == rig.evaluate(range(5))


def test_evaluation_ends_an_env_that_never_would():
    episodes = Rig(**BRIEF, env=toy_envs.Ones).evaluate(range(2), max_steps=30)
    assert [episode[:3] for episode in episodes] == [(30, 30, False)] * 2


def test_a_rollout_that_runs_out_of_steps_keeps_whole_ones_and_the_next_starts_afresh():
    rig = Rig(**BRIEF, env=toy_envs.Counter, model_type="LSTM")
    cut = rig.actors[0].handle(Collect(rig.learner.snapshot(), 0, Grant(8, 7)))
    assert (cut.trajectory.reward.shape, cut.spent) == ((2, 3), 7)
    after = rig.collect()
    assert after.restarted.all() and after.steps.episode_start[:, 0].all()


def test_an_order_that_has_waited_until_after_a_halt_touches_no_env():
    rig = Rig()
    actor, order = rig.actors[0], Collect(rig.learner.snapshot(), 0)
    actor.handle(order._replace(grant=Grant(8, 7)))  # cut short, so the next would reset the envs
    actor._context.monitor.halted, actor._envs.reset = True, pytest.fail
    assert actor.handle(order).trajectory is None
