import json

import jsonschema
import pytest

from exarl_lite.config.files import plain, read_object
from exarl_lite.tools.inspection import schema
from tests.support import ROOT, settings_of

VALIDATOR = jsonschema.Draft7Validator(json.loads(schema()))


def test_the_checked_in_schema_is_current_and_the_config_points_to_it():
    jsonschema.Draft7Validator.check_schema(VALIDATOR.schema)
    assert (ROOT / read_object(ROOT / "learner_cfg.json")["$schema"]).read_text() == schema()


def test_it_accepts_the_examples_and_what_runs_write():
    for path in [*ROOT.glob("examples/*.json"), *ROOT.glob("tests/stored/*/*/config.json")]:
        config = read_object(path)
        if path.name != "tune_space.json":
            jsonschema.Draft7Validator(json.loads(schema(config.get("agent")))).validate(config)
    VALIDATOR.validate(plain(dict(settings_of(agent="R2D2", conv_layers=[[8, 3, 1]]))))


@pytest.mark.parametrize(
    "config",
    [
        {"gama": 1},
        {"gamma": 2},
        {"agent": "CMA"},
        {"dense": [0]},
        {"total_steps": 0.5},
        {"quiet": 3},
    ],
    ids=str,
)
def test_it_refuses_what_the_program_would(config):
    assert not VALIDATOR.is_valid(config)
