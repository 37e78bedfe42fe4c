"""EXARL's config folders: `learner_cfg.json` picks one file from each of four subfolders."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from exarl_lite import paths
from exarl_lite.config.entries import Notices

# The subfolders in the order of reading, each under the key whose value names its file.
_FOLDERS = {
    "agent": "agent_cfg",
    "env": "env_cfg",
    "workflow": "workflow_cfg",
    "model_type": "model_cfg",
}
_DEFAULTS = {"agent": "DQN-v0", "env": "CartPole-v1", "workflow": "sync", "model_type": "MLP"}


def is_exarl_folder(folder: Path) -> bool:
    return any(paths.absolute(folder / name).is_dir() for name in _FOLDERS.values())


def further_files(folder: Path, chosen: Mapping[str, Any], notices: Notices) -> Iterator[Path]:
    """`chosen` holds the keys of `learner_cfg.json` and the flags, as they were written."""
    roots = [folder]
    if isinstance(module := chosen.get("load_env_module"), str) and module.isidentifier():
        # A module that brings envs may bring their files too.
        roots += [Path(str(chosen.get("load_env_path") or "")) / module]
    for key, name in _FOLDERS.items():
        wanted = f"{chosen.get(key, _DEFAULTS[key])}.json"
        files = _files(roots, name)
        found = files.get(wanted.lower(), files.get(f"default_{name}.json"))
        if found is not None:
            yield found
        elif files:
            others = ", ".join(path.name for path in files.values())
            notices.add(f"{folder / name} has no {wanted}, so none of it is read ({others}).")


def _files(roots: Sequence[Path], name: str) -> dict[str, Path]:
    """The files by their lower-case names. An earlier root wins."""
    folders = (root / name for root in reversed(roots))
    found = (x / file.name for x in folders for file in sorted(paths.absolute(x).glob("*.json")))
    return {path.name.lower(): path for path in found}
