"""Translates other frameworks' keys into ours, before anything else sees them."""

from __future__ import annotations

from exarl_lite.config.entries import Entries, Notices
from exarl_lite.config.foreign import exarl, exarl_derived, rllib, training_keys

FOREIGN_KEYS = (*rllib.KEYS, *exarl.KEYS, *exarl_derived.KEYS, *training_keys.KEYS)
SETTLED_LAST = (*exarl_derived.KEYS, *rllib.SETTLED_LAST)
# What to suggest for a misspelling of each key. Keys that have no effect here are left out.
SUGGESTIONS = {key: key for key in (*rllib.KEYS, *exarl_derived.KEYS)}
SUGGESTIONS |= exarl.RENAMED | training_keys.RENAMED


def translate(entries: Entries, earlier: Entries, notices: Notices) -> None:
    """Translates one file's keys, or the flags, in place. They will override `earlier`.

    The keys in `SETTLED_LAST` stay as they are until all sources have been read.
    """
    rllib.translate(entries, earlier)
    training_keys.translate(entries)
    exarl.translate(entries, notices)
