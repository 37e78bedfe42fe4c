import contextlib
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from docs import settings_table
from driver import options
from driver.main import main
from exarl_lite.config.resolve import Request
from exarl_lite.run.plan import make_plan
from tests.compilers import output_of
from tests.support import BRIEF, ROOT, settings_of, stand_in_learner

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_SOLVERS = {
    ROOT / "docs" / "tutorial.md": 6,
    ROOT / "docs" / "solvers.md": 3,
}  # returns printed
WITH_THE_TANK = [ROOT / "docs" / "envs.md", ROOT / "docs" / "policy_in_c.md"]


def code_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def test_the_table_of_settings_is_current():
    assert settings_table.PAGE.read_text() == settings_table.current_page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https:)([\w/.]+)", text):
        assert (page.parent / link).exists(), link
    for path in re.findall(r"\b(?:examples|benchmarks|scripts)/[\w/-]+(?:\.\w+)?", text):
        assert (ROOT / path).exists() or path.endswith(".fmu"), path  # which the reader builds


def anchors_of(page):
    """As GitHub makes them from the headings."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_headings_that_a_page_links_to_exist(page):
    for file, anchor in re.findall(r"\]\((?!https:)([\w/.]*)#([\w-]+)\)", page.read_text()):
        assert anchor in anchors_of(page.parent / file if file else page), f"{file}#{anchor}"


SHORT = {"total_steps": "1", "eval_episodes": "1", "n_steps": "5", "xla": "false"}
SHORTER = {
    "check": {"seconds": "1"},
    "tune": {"trials": "1", "seeds": "1", "fresh_seeds": "1"},
    "resume": {"total_steps": "200"},
}


def output_of_script(script, folder):
    """The time limit is generous, because a script trains a policy and the machine may be busy."""
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    return output_of("env", "-C", folder, path, "bash", "-ec", script, timeout=300)


def commands(page):
    """Each line that runs the program: its number of ranks, and its arguments."""
    for line in "".join(code_of(page, "bash")).splitlines():
        if found := re.match(
            r"(?:mpiexec -n (\d+) )?python -m driver|scripts/train(?: -n (\d+))?", line
        ):
            yield int(found[1] or found[2] or 1), shlex.split(line[found.end() :], comments=True)


@pytest.fixture
def shortened(tmp_path, monkeypatch):
    """No update reads these, so the runs may still share their traces."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ROUNDS", 0.02)
    monkeypatch.setattr("exarl_lite.agents.teaching.phases._PREPARATION", (64, 64))
    monkeypatch.setattr("exarl_lite.agents.offline.phases._STEPS", (1, 1))


@pytest.mark.slow
def test_the_commands_run_in_short_form(tmp_path, shortened):
    """In this process, once it is seen that their ranks would fit. The MPI tests have the rest."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    as_typed = [*WITH_SOLVERS, *WITH_THE_TANK, ROOT / "docs" / "fmus.md"]  # with tests of their own
    lines = [line for page in PAGES if page not in as_typed for line in commands(page)]
    assert len(lines) > 20
    for ranks, arguments in lines:
        words, flags = options.parse(arguments)
        command = words[0] if words else "train"
        if command == "train" and "help" not in flags:
            plan = make_plan(Request(*options.settings_request(arguments)), ranks)
            if plan.settings.demonstrations:  # they would earn thousands of updates
                flags |= {"updates_per_step": "0.25", "update_block": "4"}
        if command in ("train", "check", "tune"):
            flags |= SHORT | {"learner_procs": "1", "process_per_env": "1"}
        words += options.as_words(flags | SHORTER.get(command, {}))
        with stand_in_learner() if command in ("check", "tune") else contextlib.nullcontext():
            assert main(words) == 0, arguments


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_SOLVERS, ids=lambda page: page.name)
def test_the_solvers_commands_run_as_typed_but_for_their_budget(tmp_path, page):
    if not (shutil.which("cc") and shutil.which("gfortran")):
        pytest.skip("there is no cc or no gfortran on the PATH")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    brief = "--step_budget 300 --updates_per_step 0.25 --update_block 4 --xla false --output_dir"
    script = "".join(code_of(page, "bash")).replace("--output_dir", brief)
    script = script.replace("driver check", "driver check --agent random --seconds 1")
    printed = output_of_script(script, tmp_path)
    assert len(re.findall(r"^seed \d: return -", printed, re.M)) == WITH_SOLVERS[page]


@pytest.mark.slow
def test_the_tank_goes_from_its_pi_loop_to_a_policy_in_c_as_typed_but_for_its_budget(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("there is no cc on the PATH")
    envs, policy_in_c = WITH_THE_TANK
    config = json.loads(code_of(envs, "json")[0]) | {"step_budget": 700, "xla": False}
    (tmp_path / "tank.json").write_text(json.dumps(config))
    (tmp_path / "tank.py").write_text("".join(code_of(envs, "python")[:2]))
    (tmp_path / "main.c").write_text(code_of(policy_in_c, "c")[0])
    script = "".join(code_of(envs, "bash") + code_of(policy_in_c, "bash"))
    script = script.replace("driver check", "driver check --agent random --teacher null")
    printed = output_of_script(script, tmp_path)
    assert "The baseline scores" in printed
    too_low, _, too_high = map(float, re.findall(r"^level .*: valve (.*)", printed, re.M))
    assert too_low > too_high


@pytest.mark.parametrize(
    ("page", "language", "example"),
    [
        ("tutorial.md", "c", "solvers/reactor.c"),
        ("tutorial.md", "json", "solvers/reactor.json"),
        ("many.md", "json", "vector_cartpole.json"),
        ("logs.md", "json", "logs/reactor.json"),
        ("logs.md", "python", "logs/reward.py"),
        ("logs.md", "text", "logs/reactor.csv"),
    ],
)
def test_a_page_quotes_its_example_exactly(page, language, example):
    quotes = code_of(ROOT / "docs" / page, language)
    assert quotes
    for quote in quotes:
        assert quote in (ROOT / "examples" / example).read_text()


@pytest.mark.parametrize("page", ["README.md", "docs/running.md"])
def test_the_python_runs(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    (code,) = code_of(ROOT / page, "python")
    names = {}
    exec(code.replace("10_000", "500, xla=False"), names)
    assert names["result"].updates > 0


@pytest.mark.slow
def test_the_recipe_for_an_algorithm_runs(train, tmp_path):
    (code,) = code_of(ROOT / "docs" / "algorithms.md", "python")
    (tmp_path / "recipe.py").write_text(code)
    result = train(**BRIEF, agent=f"{tmp_path}/recipe.py:td3", env="Pendulum-v1", model_type="GRU")
    assert result.updates == 6


def test_the_papers_r2d2_settings_are_accepted():
    (text,) = code_of(ROOT / "docs" / "agents.md", "json")
    assert settings_of(**json.loads(text)).burn_in == 40
