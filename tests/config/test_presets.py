import dataclasses

import pytest

from exarl_lite.agents.configure import configure, settings_class
from exarl_lite.agents.table import BUILT_IN, DATA_PRESETS

derived_sac = dataclasses.replace(BUILT_IN["SAC"], defaults={"tau": 0.5})
no_presets = dataclasses.replace(BUILT_IN["SAC"], presets=None, defaults={"lr": 0.25})


def resolved(name, **given):
    return configure(None, {"agent": f"{__name__}:{name}", **given})


def test_each_value_names_the_last_preset_that_set_it():
    s, _, origins, *_ = configure(None, {"agent": "DDPG", "model_type": "Memory"})
    assert [(getattr(s, key), origins[key]) for key in ("min_replay_size", "gamma", "tau")] == [
        (500, "preset continuous"),
        (0.98, "preset continuous_memory"),
        (0.15, "preset continuous_episodes"),
    ]
    assert (s.critics, origins["critics"]) == (1, "preset ddpg")


@pytest.mark.parametrize("model_type", ["MLP", "LSTM", "Memory", "mine:core"])
def test_an_algorithm_derived_from_an_agent_keeps_its_presets_under_its_own_defaults(model_type):
    sac = dict(configure(None, {"agent": "SAC", "model_type": model_type}).settings)
    own = dict(resolved("derived_sac", model_type=model_type).settings)
    assert {key for key in sac if sac[key] != own[key]} == {"agent", "tau"}


def test_an_algorithm_without_presets_takes_those_of_its_data():
    s, _, origins, *_ = resolved("no_presets", model_type="GRU")
    assert (s.batch_size, origins["batch_size"]) == (16, "preset dqn_memory")
    assert s.learning_rate == 0.25  # in another library's spelling, over the preset's 0.002


def test_a_preset_has_one_meaning_and_sets_only_our_keys():
    known = {}
    for table in (*(x.presets or {} for x in BUILT_IN.values()), *DATA_PRESETS.values()):
        for name, preset in table.items():
            assert known.setdefault(name, preset) is preset
            assert preset.values.keys() <= settings_class().model_fields.keys()
