"""MiniGrid's memory task: see an object, walk down a corridor, and go to its like.

python -m driver --config examples/minigrid_memory.json
"""

import gymnasium
from minigrid.wrappers import ImgObsWrapper, OneHotPartialObsWrapper


def make(name="MiniGrid-MemoryS7-v0"):
    """The view's cells hold codes, not brightness. The mission is a text that never changes."""
    return ImgObsWrapper(OneHotPartialObsWrapper(gymnasium.make(name)))
