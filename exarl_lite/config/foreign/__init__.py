"""Other frameworks' spellings, turned into ours before anything else sees them."""

from __future__ import annotations

from exarl_lite.config.entries import Entries, Remarks
from exarl_lite.config.foreign import exarl, exarl_derived, rllib

FOREIGN_KEYS = (*rllib.KEYS, *exarl.KEYS, *exarl_derived.KEYS)


def translate(entries: Entries, earlier: Entries, remarks: Remarks) -> None:
    """One source's keys (a file's, or the flags), in place. They will override `earlier`.

    Keys whose meaning depends on others stay, for `exarl_derived` to settle at the end.
    """
    rllib.translate(entries, earlier)
    exarl.translate(entries, remarks)
