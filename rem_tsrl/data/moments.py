"""Running statistics of each column."""

from typing import Any

import numpy as np

_MIN_BUFFERED_ROWS = 4096  # Short episodes are buffered, to amortize NumPy's overhead per call.
_BLOCK_ELEMENTS = 1 << 17  # A block of this size is transposed within the CPU cache.


class Moments:
    """Accumulates the minimum, maximum, mean and standard deviation of rows.

    Attributes:
        count: The number of rows added.
    """

    def __init__(self) -> None:
        self.count = self._flushed_count = 0
        self._buffer: list[np.ndarray] = []
        self._low: Any = np.inf
        self._high: Any = -np.inf
        # Sums are relative to the first row, so that a large offset costs no precision.
        self._origin: Any = 0.0
        self._sum: Any = 0.0
        self._sum_of_squares: Any = 0.0

    def add(self, rows: np.ndarray) -> None:
        """Includes more rows.

        Args:
            rows: (N, ...) values, which must not be modified afterwards.
        """
        if len(rows):
            self._buffer.append(rows)
            self.count += len(rows)
        if self.count - self._flushed_count >= _MIN_BUFFERED_ROWS:
            self._flush()

    @property
    def low(self) -> Any:
        """Each column's minimum."""
        return self._flush()._low

    @property
    def high(self) -> Any:
        """Each column's maximum."""
        return self._flush()._high

    @property
    def mean(self) -> Any:
        """Each column's mean."""
        return self._flush()._origin + self._sum / self.count

    @property
    def std(self) -> Any:
        """Each column's population standard deviation."""
        mean_square = self._flush()._sum_of_squares / self.count
        return np.sqrt(np.maximum(mean_square - (self._sum / self.count) ** 2, 0))

    def _flush(self) -> "Moments":
        if self._buffer:
            rows = np.concatenate(self._buffer) if len(self._buffer) > 1 else self._buffer[0]
            if not self._flushed_count:
                self._origin = rows[0].astype(float)
            for block in np.array_split(rows, min(rows.size // _BLOCK_ELEMENTS + 1, len(rows))):
                # NumPy reduces a contiguous last axis many times faster than a narrow first one.
                columns = np.moveaxis(block, 0, -1).astype(float, order="C")
                self._low = np.minimum(self._low, columns.min(axis=-1))
                self._high = np.maximum(self._high, columns.max(axis=-1))
                columns -= self._origin[..., None]
                self._sum += columns.sum(axis=-1)
                self._sum_of_squares += np.einsum("...n,...n->...", columns, columns)
            self._buffer, self._flushed_count = [], self.count
        return self
