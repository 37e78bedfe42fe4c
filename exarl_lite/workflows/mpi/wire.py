"""A message as one buffer of bytes: a JSON outline, then its arrays as they are. No pickle."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from exarl_lite.envs.actions import ActionSpec
from exarl_lite.envs.control.spec import ControlSpec, SetPoint
from exarl_lite.envs.names import Entries, Names
from exarl_lite.envs.observations import Part
from exarl_lite.models.spec import Encoder, LayerRow, LayerSpec, ModelSpec
from exarl_lite.trajectory import Array, Timesteps
from exarl_lite.workflows import messages

_RECORDS = {
    record.__name__: record
    for record in (
        *(kind for kind in vars(messages).values() if hasattr(kind, "_fields")),
        *(Timesteps, ActionSpec, Part, LayerSpec, Encoder, LayerRow, ModelSpec),
        *(Names, Entries, ControlSpec, SetPoint),
    )
}
_ALIGNMENT = 8


def encode(message: Any) -> Array:
    arrays: list[tuple[int, Array]] = []
    end = 0

    def outline(value: Any) -> Any:
        nonlocal end
        if isinstance(value, np.ndarray):
            arrays.append((end, value))
            end += _aligned(value.nbytes)
            return ["array", arrays[-1][0], value.dtype.str, value.shape]
        if isinstance(value, np.generic):
            return ["scalar", outline(np.asarray(value))]
        if isinstance(value, tuple | list):
            return [type(value).__name__, *map(outline, value)]
        if isinstance(value, dict):
            return {key: outline(item) for key, item in value.items()}
        return value

    text = json.dumps(outline(message)).encode()
    header = len(text).to_bytes(_ALIGNMENT, "little") + text
    start = _aligned(len(header))
    buffer = np.zeros(start + end, np.uint8)
    buffer[: len(header)] = np.frombuffer(header, np.uint8)
    for offset, array in arrays:
        _view(buffer, start + offset, array.dtype, array.shape)[...] = array
    return buffer


def decode(buffer: Array) -> Any:
    """The message's arrays are views of `buffer`."""
    header_size = _ALIGNMENT + int.from_bytes(buffer[:_ALIGNMENT].tobytes(), "little")
    start = _aligned(header_size)

    def fill(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: fill(item) for key, item in value.items()}
        if not isinstance(value, list):
            return value
        kind, *items = value
        if kind == "array":
            return _view(buffer, start + items[0], np.dtype(items[1]), items[2])
        items = [fill(item) for item in items]
        if kind == "scalar":
            return items[0][()]
        if kind in _RECORDS:
            return _RECORDS[kind](*items)
        return {"tuple": tuple, "list": list}[kind](items)

    return fill(json.loads(buffer[_ALIGNMENT:header_size].tobytes()))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _view(buffer: Array, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
