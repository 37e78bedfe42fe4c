"""docs/python.md describes every public name as the code has it."""

import re

import pytest

import exarl_lite
from docs import python_reference

ENTRIES = list(python_reference.entries())


def test_the_page_is_current():
    page = python_reference.PAGE.read_text()
    assert page == python_reference.current_page(), "Run: python -m docs.python_reference"


def test_the_page_has_every_public_name_and_every_method_of_policy():
    headings = re.findall(r"^#{2,3} (.*)", python_reference.PAGE.read_text(), re.M)
    methods = {f"Policy.{name}" for name in dir(exarl_lite.Policy) if not name.startswith("_")}
    assert set(headings) >= set(exarl_lite.__all__) | methods


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_a_public_name_has_a_docstring_and_describes_its_fields(entry):
    assert entry.docstring
    undescribed = [
        x.name for x in entry.fields if not (x.comment or f"`{x.name}" in entry.docstring)
    ]
    assert not undescribed


def test_a_signature_keeps_its_markers_and_the_commas_within_a_type():
    signatures = {entry.name: " ".join(entry.signature.split()) for entry in ENTRIES}
    assert signatures["resume"].startswith("exarl_lite.resume( run: str | os.PathLike[str], /, *,")
    assert "custom_core: str | Callable[..., Any] | None = None," in signatures["Policy.load"]
    assert signatures["Policy.action_repeat"] == "Policy.action_repeat: int"
