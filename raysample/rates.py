"""Estimation of the rate at which a counter increases."""

from collections import deque

_WINDOW_SECONDS = 4.0


class RateEstimator:
    """Averages over `_WINDOW_SECONDS`, and over at least the last change, because steps are reported in chunks."""

    def __init__(self) -> None:
        self._changes: deque[tuple[float, int]] = deque()

    def update_rate(self, seconds: float, count: int) -> float:
        changes = self._changes
        if changes and count < changes[-1][1]:  # the run was restored from a checkpoint
            changes.clear()
        if not changes or changes[-1][1] != count:
            changes.append((seconds, count))
        while len(changes) > 2 and changes[1][0] < seconds - _WINDOW_SECONDS:
            changes.popleft()
        return (count - changes[0][1]) / max(seconds - changes[0][0], 1e-9)
