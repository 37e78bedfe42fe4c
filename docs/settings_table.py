"""Rewrites the tables in settings.md, and the JSON Schema: python -m docs.settings_table"""

from collections import defaultdict
from pathlib import Path

from benchmarks.learning_tasks import TABLES
from benchmarks.reporting import between_marks, table
from exarl_lite import UsageError
from exarl_lite.agents.configure import configure, settings_class
from exarl_lite.agents.descriptions import default_of, keys_by_section, meaning_of, shown
from exarl_lite.agents.table import BUILT_IN, DATA_PRESETS
from exarl_lite.config.cores import CORES
from exarl_lite.config.presets import ANY_MODEL, WITH_MEMORY
from exarl_lite.tools.inspection import schema

PAGE = Path(__file__).with_name("settings.md")
MODELS = ("MLP", *CORES)


def keys() -> str:
    kind, sections = settings_class(), []
    for heading, names in keys_by_section().items():
        rows = [
            (
                f"`{key}`" + r" \*" * bool(kind.model_fields[key].frozen),
                meaning_of(key, kind),
                default_of(key, kind),
            )
            for key in names
        ]
        sections.append(f"### {heading}\n\n{table(('key', 'meaning', 'default'), rows)}")
    return "\n\n".join(sections)


def presets() -> str:
    tables = {name: algorithm.presets or {} for name, algorithm in BUILT_IN.items()}
    tables |= {f'`data="{data}"`': x for data, x in DATA_PRESETS.items()}
    rows = []
    for name, preset in {name: x for some in tables.values() for name, x in some.items()}.items():
        agents = ", ".join(agent for agent, some in tables.items() if name in some)
        groups = {ANY_MODEL: "any", WITH_MEMORY: "any but MLP"}
        values = "<br>".join(f"`{key}` {shown(x)}" for key, x in preset.values.items())
        models = groups.get(preset.models, ", ".join(preset.models))
        rows.append((f"`{name}`", agents, models, values or "nothing"))
    return table(("preset", "agents", "`model_type`", "sets"), rows)


def measured() -> str:
    """Counts the envs of the learning tables, leaving out the rows that have a config."""
    envs = defaultdict(set)
    for row in (row for rows in TABLES.values() for row in rows if row.config is None):
        model = row.model_type or configure(None, {"agent": row.agent}).settings.model_type
        envs[row.agent, model].add(row.task.env)

    def cell(agent: str, model: str) -> str:
        try:
            configure(None, {"agent": agent, "model_type": model})
        except UsageError:
            return "refused"
        return f"**{len(envs[agent, model])}**" if envs[agent, model] else "none"

    agents = [name for name, algorithm in BUILT_IN.items() if algorithm.losses]
    rows = [(agent, *(cell(agent, model) for model in MODELS)) for agent in agents]
    return table(("agent", *MODELS), rows)


def current_page() -> str:
    text = PAGE.read_text()
    for part in (presets, measured, keys):
        text = between_marks(text, part.__name__, part())
    return text


if __name__ == "__main__":
    PAGE.write_text(current_page())
    (PAGE.parents[1] / "learner_cfg.schema.json").write_text(schema())
