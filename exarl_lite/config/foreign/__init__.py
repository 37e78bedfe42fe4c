"""Other frameworks' spellings, turned into ours before anything else sees them."""

from __future__ import annotations

from exarl_lite.config.entries import Entries, Remarks
from exarl_lite.config.foreign import exarl, exarl_actor_critic, exarl_derived, rllib, training_keys

FOREIGN_KEYS = (*rllib.KEYS, *exarl.KEYS, *exarl_derived.KEYS, *training_keys.KEYS)
SETTLED_LAST = (*exarl_derived.KEYS, *rllib.SETTLED_LAST)
# For a key that is misspelt: the key to suggest. One that has no effect here is not suggested.
SUGGESTIONS = (
    {key: key for key in (*rllib.KEYS, *exarl_derived.KEYS)}
    | exarl.RENAMED
    | exarl_actor_critic.RENAMED
    | training_keys.RENAMED
)


def translate(entries: Entries, earlier: Entries, remarks: Remarks) -> None:
    """One source's keys (a file's, or the flags), in place. They will override `earlier`.

    Keys whose meaning depends on others stay, for `exarl_derived` to settle at the end.
    """
    rllib.translate(entries, earlier)
    training_keys.translate(entries)
    exarl.translate(entries, remarks)
