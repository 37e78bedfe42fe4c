"""MiniGrid's memory task: see an object, walk down a corridor, and go to the matching object.

python -m driver --config examples/minigrid_memory.json
"""

import gymnasium
from minigrid.wrappers import ImgObsWrapper, OneHotPartialObsWrapper


def make(name="MiniGrid-MemoryS7-v0"):
    """Makes the codes in the view one-hot, and drops the mission text, which never changes."""
    return ImgObsWrapper(OneHotPartialObsWrapper(gymnasium.make(name)))
