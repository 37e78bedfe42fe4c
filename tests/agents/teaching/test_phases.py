"""The phases of teaching fit the run's length."""

import pytest

from exarl_lite.agents.configure import configure
from exarl_lite.config.files import stored
from tests.support import settings_of

TAUGHT = {"agent": "SAC", "teacher": "pid.py:pid"}


@pytest.mark.parametrize(
    ("given", "driven", "end"),
    [
        ({"step_budget": 5000}, 1000, 4250),  # evaluation may take 15%
        ({"total_steps": 400}, 100, 400),
        ({"total_steps": 400, "teacher": None, "demonstrations": "log.npz"}, 100, 400),
        ({"total_steps": 50_000}, 1000, 6000),
        ({"total_steps": 400, "imitation_steps": 5000}, 100, 5100),
    ],
)
def test_imitation_has_faded_by_the_end_of_the_run(given, driven, end):
    settings = settings_of(**TAUGHT | given)
    assert (settings.teacher_steps, settings.imitation_ends) == (driven, end)


def test_a_short_run_that_is_made_longer_goes_on_imitating():
    before = stored(settings_of(**TAUGHT, total_steps=400))
    assert configure(before, {"total_steps": 3000}).settings.imitation_ends == 3000
