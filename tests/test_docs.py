import json
import re

import pytest

from docs import settings_table
from tests.support import ROOT, settings_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def test_the_table_of_settings_is_current():
    assert settings_table.PAGE.read_text() == settings_table.current_page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https:)([\w/.]+)", text):
        assert (page.parent / link).exists(), link
    for path in re.findall(r"\b(?:examples|benchmarks|scripts)/[\w/]+(?:\.\w+)?", text):
        assert (ROOT / path).exists(), path


def test_the_readmes_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = blocks(ROOT / "README.md", "python")
    names = {}
    exec(code.replace("10_000", "500"), names)
    assert names["env"].action_space.contains(names["action"])


def test_the_papers_r2d2_settings_are_accepted():
    (text,) = blocks(ROOT / "docs" / "agents.md", "json")
    assert settings_of(**json.loads(text)).burn_in == 40
