"""Rewrites python.md from the public names' docstrings: python -m docs.python_reference

A field's description is the comment at the end of its line. In a docstring, a line that ends a
sentence also ends a paragraph of the page.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import exarl_lite
from benchmarks.reporting import between_marks, table

PAGE = Path(__file__).with_name("python.md")
# The order of the page. A public name that is not listed here comes at the end.
FIRST = (
    *("train", "resume", "TrainResult", "Event", "UsageError", "RunError"),
    *("Policy", "Decision", "Solver", "FMU", "Agent", "Algorithm", "Network", "Head"),
)
WIDTH = 88


class Field(NamedTuple):
    name: str
    type: str
    default: str
    comment: str


class Entry(NamedTuple):
    """A public function, class or method."""

    name: str
    signature: str
    docstring: str
    fields: tuple[Field, ...] = ()


def entries() -> Iterator[Entry]:
    for name in sorted(exarl_lite.__all__, key=lambda x: (*FIRST, x).index(x)):
        source = inspect.getsource(getattr(exarl_lite, name))
        (node,) = ast.parse(source).body
        if isinstance(node, ast.ClassDef):
            yield from _class_entries(node, source.splitlines())
        else:
            yield Entry(name, _signature(f"exarl_lite.{name}", node), _docstring(node))


def _class_entries(node: ast.ClassDef, lines: list[str]) -> Iterator[Entry]:
    methods = {x.name: x for x in node.body if isinstance(x, ast.FunctionDef)}
    fields = tuple(
        _field(x, lines)
        for x in node.body
        if isinstance(x, ast.AnnAssign) and not ast.unparse(x.target).startswith("_")
    )
    # The user makes a class that has `load` by calling that, so its constructor is not shown.
    if "__init__" in methods and "load" not in methods:
        signature = _signature(f"exarl_lite.{node.name}", methods["__init__"])
    else:
        bases = ", ".join(map(ast.unparse, node.bases))
        signature = f"class exarl_lite.{node.name}" + (f"({bases})" if bases else "")
    yield Entry(node.name, signature, _docstring(node), fields)
    parents = getattr(exarl_lite, node.name).__mro__[1:]
    for name, method in methods.items():
        # A method such as Gymnasium's `step` is documented by the class that first defines it.
        if not name.startswith("_") and not any(hasattr(x, name) for x in parents):
            title = f"{node.name}.{name}"
            yield Entry(title, _signature(title, method), _docstring(method))


def _field(node: ast.AnnAssign, lines: list[str]) -> Field:
    default = ast.unparse(node.value) if node.value else ""
    if default.startswith("field("):
        factory = re.search(r"default_factory=(\w+)", default)
        default = f"{factory[1]}()".replace("dict()", "{}") if factory else ""
    comment = lines[node.end_lineno - 1].partition("  # ")[2]
    return Field(ast.unparse(node.target), ast.unparse(node.annotation), default, comment)


def _signature(name: str, node: ast.FunctionDef) -> str:
    returns = "" if node.name == "__init__" else ast.unparse(node.returns)
    if "property" in map(ast.unparse, node.decorator_list):
        return f"{name}: {returns}"
    arguments, depth = [""], 0
    for character in ast.unparse(node.args):
        depth += (character in "[(") - (character in "])")
        if character == "," and not depth:
            arguments.append("")
        else:
            arguments[-1] += character
    arguments = [x.strip().replace("=", " = ") for x in arguments if x not in ("self", "cls")]
    ending = f") -> {returns}" if returns else ")"
    if len(line := f"{name}({', '.join(arguments)}{ending}") <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {x}," for x in arguments), ending])


def _docstring(node: ast.ClassDef | ast.FunctionDef) -> str:
    return ast.get_docstring(node) or ""


def _section(entry: Entry) -> str:
    text = re.sub(r"\.\n+", ".\n\n", entry.docstring)
    text = re.sub(r"docs/(\w+\.md)", r"[\1](\1)", text)
    heading = "###" if "." in entry.name else "##"
    parts = [f"{heading} {entry.name}", f"```python\n{entry.signature}\n```", text]
    if entry.fields:
        columns = {
            "field": [_code(x.name) for x in entry.fields],
            "type": [_code(x.type) for x in entry.fields],
            "default": [_code(x.default) for x in entry.fields],
            "meaning": [x.comment for x in entry.fields],
        }
        columns = {header: cells for header, cells in columns.items() if any(cells)}
        parts.append(table(list(columns), zip(*columns.values(), strict=True)))
    return "\n\n".join(parts)


def _code(text: str) -> str:
    return "`" + text.replace("|", "\\|") + "`" if text else ""


def current_page() -> str:
    return between_marks(PAGE.read_text(), "names", "\n\n".join(map(_section, entries())))


if __name__ == "__main__":
    PAGE.write_text(current_page())
