"""Writes a video of an episode."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from exarl_lite import storage
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.errors import UsageError

_DEFAULT_FPS = 30


@contextmanager
def video_writer(path: Path, env: EnvAdapter) -> Iterator[Callable[[], None]]:
    """Yield a function that adds the env's current frame to the video."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise UsageError(f"--video is {path}. Name a .mp4 or .gif file.")
    storage.prepare_output_path(path)
    try:
        import imageio.v2 as imageio
    except ImportError:
        raise UsageError('--video needs the video extra: pip install ".[video]".') from None
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # frames need no screen, and no sound
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    fps = (getattr(env.env, "metadata", None) or {}).get("render_fps")
    if not (isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf):
        fps = _DEFAULT_FPS
    options: dict[str, Any] = {"fps": fps, "macro_block_size": 2}
    if path.suffix.lower() == ".gif":
        options = {"duration": 1000 / float(fps), "loop": 0}

    with storage.replacing(path) as draft, imageio.get_writer(draft, **options) as writer:

        def add_frame() -> None:
            try:
                frame = env.env.render()
            except (gymnasium.error.DependencyNotInstalled, NotImplementedError) as error:
                raise UsageError(f"--video needs an env that renders: {error!r}.") from None
            if hasattr(env.env, "num_envs") and np.ndim(frame) == 4:
                frame = frame[0]
            if np.ndim(frame) != 3:
                raise UsageError("--video needs render() to return an RGB array, but it does not.")
            writer.append_data(np.asarray(frame, np.uint8))

        yield add_frame
