"""Rewrites the table in settings.md, and the JSON Schema: python -m docs.settings_table"""

import itertools
from pathlib import Path

from benchmarks.reporting import between_marks, table
from exarl_lite.config.defaults import describe_default
from exarl_lite.config.schema import schema_text
from exarl_lite.config.settings import Settings, group_of

PAGE = Path(__file__).with_name("settings.md")


def current_page() -> str:
    fields, sections = Settings.model_fields, []
    for group, keys in itertools.groupby(fields, group_of):
        rows = [(f"`{key}`", fields[key].description, describe_default(key)) for key in keys]
        sections.append(f"### {group}\n\n{table(('key', 'meaning', 'default'), rows)}")
    return between_marks(PAGE, "keys", "\n\n".join(sections))


if __name__ == "__main__":
    PAGE.write_text(current_page())
    (PAGE.parents[1] / "learner_cfg.schema.json").write_text(schema_text())
