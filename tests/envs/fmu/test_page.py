"""docs/fmus.md, with a stand-in for the learner."""

import shutil

import pytest

from driver import options
from driver.main import main
from tests.compilers import build
from tests.support import ROOT
from tests.test_docs import code_of, commands

PAGE, EXAMPLE = ROOT / "docs" / "fmus.md", ROOT / "examples" / "fmu"
ONE_EPISODE = {"episodes": "1"}
SHORTER = {"check": {"seconds": "1"}, "evaluate": ONE_EPISODE, "robustness": ONE_EPISODE}


@pytest.mark.parametrize(("language", "file"), [("json", "heater.json"), ("python", "heater.py")])
def test_it_quotes_the_example_exactly(language, file):
    (quote,) = code_of(PAGE, language)
    assert quote in (EXAMPLE / file).read_text()


@pytest.mark.slow
@pytest.mark.stand_in
def test_its_commands_run_in_short_form_and_its_c_compiles(builder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ROUNDS", 0.02)
    builder.build(shutil.copytree(EXAMPLE, tmp_path / "examples" / "fmu") / "heater.fmu")
    for _, arguments in commands(PAGE):
        words, flags = options.parse(arguments)
        flags |= SHORTER.get(words[0], {}) if words else {"step_budget": "400"}
        assert main([*words, *options.as_words(flags)]) == 0, arguments
    (tmp_path / "control.c").write_text(*code_of(PAGE, "c"))
    build("cc", tmp_path / "control.o", "-c", "-I", "heater_policy", "control.c")
