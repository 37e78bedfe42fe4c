"""An observation as the one scaled vector that losses see, and back again, in NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exarl_lite.models import layout
from exarl_lite.models.centring import Centring, exact_mean
from exarl_lite.models.preprocessing import Preprocessing
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Array


class ObservationVector:
    """Each entry is `(value - mean) * scale`. Discrete parts are one-hot, with 0 and 1 as those."""

    def __init__(self, spec: ModelSpec, flat_statistics: Array) -> None:
        self._parts, self._centring = spec.env.parts, Centring(spec)
        self._centring.load(flat_statistics)
        self._statistics = statistics = layout.views(spec.statistics_layout(), flat_statistics)
        self._preprocessing = Preprocessing(spec, np, lambda x: x.astype(np.float32))
        self.mean, self.scale = np.zeros(spec.env.width), np.ones(spec.env.width)
        self._widths = {part.name: (part.width,) for part in self._parts}
        for part, (_, span, _) in zip(self._parts, layout.spans(self._widths), strict=True):
            if f"{part.name}/mean" in statistics:
                self.mean[span] = exact_mean(part, statistics).ravel()
                self.scale[span] = statistics[f"{part.name}/scale"].ravel()

    def of(self, parts: Sequence[Array]) -> Array:
        """Parts of (rows, ...) -> (rows, width)."""
        scaled = self._preprocessing.observation(
            self._centring.observation(parts), self._statistics
        )
        pairs = zip(scaled, self._parts, strict=True)
        return np.concatenate([x.reshape(len(x), part.width) for x, part in pairs], axis=1)

    def parts(self, vector: Array) -> tuple[Array, ...]:
        """The reverse of `of`. An entry that is a whole number takes the nearest value."""
        pieces = layout.views(self._widths, vector / self.scale + self.mean).values()
        parts = []
        for part, x in zip(self._parts, pieces, strict=True):
            if part.sizes:
                entries = np.split(x, np.cumsum(part.sizes)[:-1], axis=1)
                x = np.stack([entry.argmax(axis=1) for entry in entries], axis=1) + part.starts
            elif not part.is_float:
                is_binary = part.kind == "binary" or part.dtype == "bool"
                limits = None if is_binary else np.iinfo(part.dtype)
                x = np.rint(x).clip(*(0, 1) if limits is None else (limits.min, limits.max))
            parts.append(x.reshape(len(x), *part.shape).astype(part.dtype))
        return tuple(parts)
