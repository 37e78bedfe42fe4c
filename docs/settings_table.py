"""Rewrites the table in settings.md, and the JSON Schema: python -m docs.settings_table"""

from pathlib import Path

from benchmarks.reporting import between_marks, table
from exarl_lite.agents.configure import settings_class
from exarl_lite.agents.descriptions import describe_default, keys_by_section
from exarl_lite.tools.inspection import schema

PAGE = Path(__file__).with_name("settings.md")


def current_page() -> str:
    fields, sections = settings_class().model_fields, []
    for group, keys in keys_by_section().items():
        rows = [
            (f"`{key}`", fields[key].description, describe_default(key).replace("; ", "<br>"))
            for key in keys
        ]
        sections.append(f"### {group}\n\n{table(('key', 'meaning', 'default'), rows)}")
    return between_marks(PAGE, "keys", "\n\n".join(sections))


if __name__ == "__main__":
    PAGE.write_text(current_page())
    (PAGE.parents[1] / "learner_cfg.schema.json").write_text(schema())
