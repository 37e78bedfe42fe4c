"""Envs that take many actions in a call: vector envs, and PettingZoo's parallel ones."""
