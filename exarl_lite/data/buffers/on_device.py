"""A copy of replay's large observations on the GPU, from which the batches take them.

So an image crosses to the GPU once, and not each time that it is drawn. Main memory keeps the whole
replay, for checkpoints. The links and priorities stay there too, as a draw needs few of them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exarl_lite.backend import interface as backend
from exarl_lite.data.buffers.replay import ReplayBuffer, Samples
from exarl_lite.data.buffers.store import StepStore
from exarl_lite.envs.observations import Part

_LEAST_BYTES = 1024  # of a step's part. For a smaller one, the extra calls would cost more
_SHARE_OF_MEMORY = 0.25
_MOST_ROWS = 256  # in one copy


def parts_for_device(parts: Sequence[Part], capacity: int) -> tuple[int, ...]:
    """The indices of those that are large, if they all fit. A precise one is centred in NumPy."""
    sizes = {
        index: size
        for index, part in enumerate(parts)
        if part.dtype in ("uint8", "float32") and not part.precise
        if (size := part.size * np.dtype(part.dtype).itemsize) >= _LEAST_BYTES
    }
    fits = sizes and capacity * sum(sizes.values()) <= _SHARE_OF_MEMORY * backend.gpu_memory()
    return tuple(sizes) if fits else ()


class DeviceObservations:
    def __init__(self, buffer: ReplayBuffer, parts: tuple[int, ...]) -> None:
        """From now on, the `buffer`'s samples hold slots in place of these `parts`."""
        self.parts = buffer.parts_as_slots = parts
        self._arrays: dict[int, backend.DeviceArray] = {}
        self._capacity = self._copied = 0  # the second is a serial

    def put_into(self, samples: Samples, store: StepStore) -> Samples:
        """Call it right after the draw, before a new step can take one of their slots."""
        if self.parts:
            self._catch_up(store)
            observation = tuple(
                self._arrays[index].take(x) if index in self._arrays else x
                for index, x in enumerate(samples.steps.observation)
            )
            samples = samples._replace(steps=samples.steps._replace(observation=observation))
        return samples

    def _catch_up(self, store: StepStore) -> None:
        columns = {index: store.observations(index) for index in self.parts}
        if store.capacity != self._capacity:  # the store has grown
            self._arrays.clear()
            self._arrays |= {i: backend.DeviceArray(x.shape, x.dtype) for i, x in columns.items()}
            self._capacity, self._copied = store.capacity, 0
        for first in range(max(self._copied, store.oldest), store.written, _MOST_ROWS):
            count = min(_MOST_ROWS, store.written - first)
            # Each size is compiled, so the last row repeats up to a power of two.
            rows = np.arange(1 << (count - 1).bit_length()).clip(max=count - 1)
            slots = (first + rows) % store.capacity
            for index, array in self._arrays.items():
                array.put(slots, columns[index][slots])
        self._copied = store.written
