"""The rules of docs/architecture.md that the import linter cannot hold."""

import ast
from collections import Counter

from exarl_lite.agents.table import BUILT_IN
from tests.support import ROOT, python

SOURCE = [*ROOT.glob("exarl_lite/**/*.py"), *ROOT.glob("driver/*.py")]
MAY_NAME_AGENTS = (ROOT / "exarl_lite/agents", ROOT / "exarl_lite/config/foreign")


def test_no_folder_has_more_than_15_python_files():
    tops = ("exarl_lite", "driver", "tests", "examples", "benchmarks", "docs")
    paths = (path for top in tops for path in (ROOT / top).rglob("*.py"))
    counts = Counter(path.parent for path in paths if ".venv" not in path.relative_to(ROOT).parts)
    assert {folder: count for folder, count in counts.items() if count > 15} == {}


def names_of_agents(path):
    """Lines that compare something with an agent's name, or import a built-in agent."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Compare | ast.MatchValue):
            if {x.value for x in ast.walk(node) if isinstance(x, ast.Constant)} & BUILT_IN.keys():
                yield node.lineno
        elif isinstance(node, ast.ImportFrom):
            names = {*node.module.split("."), *(alias.name for alias in node.names)}
            if names & {"dqn", "actor_critic", "BUILT_IN", "RANDOM"}:
                yield node.lineno


def test_nothing_outside_agents_asks_which_agent_runs():
    asking = {path for path in SOURCE if any(names_of_agents(path))}
    assert ROOT / "exarl_lite/agents/table.py" in asking
    assert [x for x in asking if not any(map(x.is_relative_to, MAY_NAME_AGENTS))] == []


def test_defining_an_algorithm_and_reading_settings_import_no_numpy():
    code = "import sys; from exarl_lite.agents.configure import configure"
    code += (
        "; configure(None, {'agent': 'examples/qr_dqn.py:qr_dqn'}); print('numpy' in sys.modules)"
    )
    assert python("-c", code).stdout == "False\n"
