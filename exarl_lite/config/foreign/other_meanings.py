"""Keys that mean one thing here and another in Stable-Baselines3, RLlib or CleanRL."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import Any

from exarl_lite.config.consistency import NoEffect, Rules, Spellings
from exarl_lite.config.foreign import training_keys

# Values that suggest the other meaning.
_LONGEST_N_STEP_RETURN, _MOST_LAYERS, _SMALLEST_BATCH_OF_STEPS = 20, 3, 128


class OtherMeanings(Rules):
    """These rules only give notices. They change no setting."""

    def __init__(self, used: Set[str]) -> None:
        """`used` are the keys that the agent has a use for."""
        self._used, self._replays = used, "return_steps" in used

    def without_effect(self, s: Any) -> Iterator[NoEffect]:
        if "learn_temperature" in self._used and "entropy_coefficient" not in self._used:
            reason = f"not used by {s.agent}, which has temperature and learn_temperature"
            yield reason, ["entropy_coefficient"]

    def notices(self, s: Any, given: Spellings) -> Iterator[str]:
        is_foreign = not training_keys.RENAMED.keys().isdisjoint(given.values())
        if given.get("n_steps") == "n_steps" and s.n_steps is not None:
            yield from self._n_steps_notices(s, given)
        name = "target_update_interval"
        if is_foreign and given.get(name) == name and s.tau == 1 and s.updates_per_step != 1:
            updates = max(1, round(s.target_update_interval * s.updates_per_step))
            yield (
                f"{name} counts updates here, and env steps in Stable-Baselines3's DQN. For "
                f"{s.target_update_interval:,} env steps, set it to {updates:,}."
            )
        is_suspect = is_foreign or s.batch_size >= _SMALLEST_BATCH_OF_STEPS
        if is_suspect and "batch_size" in given and s.has_memory and self._replays:
            yield (
                f"With replay and {s.model_type}, batch_size counts sequences and not steps, so "
                f"each update learns from {s.batch_size:,} sequences."
            )
        if given.get("dense") == "net_arch" and s.has_memory:
            yield (
                "net_arch sets dense, the layers before the memory core. For layers after it, as "
                "in Stable-Baselines3's RecurrentPPO, use head_dense."
            )
        for key in ("lstm_layers", "window_layers"):
            widths = getattr(s, key)
            if given.get(key) == key and len(widths) == 1 and widths[0] <= _MOST_LAYERS:
                yield (
                    f"{key} lists widths, so this is one layer of width {widths[0]}. For "
                    f"{widths[0]} of width 64, set it to {[64] * widths[0]}."
                )

    def _n_steps_notices(self, s: Any, given: Spellings) -> Iterator[str]:
        tells_them_apart = "rollout_length" in given and s.rollout_length != s.n_steps
        if "rollout_length" in self._used and not tells_them_apart:
            other = "the steps per rollout, as in Stable-Baselines3, use rollout_length"
        elif self._replays and s.n_steps <= _LONGEST_N_STEP_RETURN:
            other = "n-step returns, as in Stable-Baselines3, use return_steps"
        else:
            return
        yield f"n_steps cuts every episode off at {s.n_steps} steps. For {other}."
