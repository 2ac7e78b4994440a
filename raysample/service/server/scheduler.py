"""Schedules the server's CPU time. A busy server applies back-pressure by requesting longer chunks."""

import time

_MERGE_CPU_FRACTION = 0.3  # of one core
_CALL_SECONDS, _SECONDS_PER_BYTE = 5e-4, 5e-10  # Ray's overhead per tally
_DEFAULT_CHUNK_SECONDS = 0.4
_MAX_BIAS_AGE_SECONDS = 0.5
_HEARTBEAT_TIMEOUT_SECONDS = 6.0


class Scheduler:
    def __init__(self) -> None:
        self._merge_cost = _CALL_SECONDS
        self._refit_cost = self._assessment_cost = 0.0
        self._last_refit_time = self._last_assessment_time = time.monotonic()
        self._total_seconds = dict.fromkeys(("merge_seconds", "fit_seconds", "assessment_seconds"), 0.0)

    def record_merge(self, seconds: float, byte_count: int) -> None:
        self._total_seconds["merge_seconds"] += seconds
        self._merge_cost += 0.1 * (seconds + _CALL_SECONDS + byte_count * _SECONDS_PER_BYTE - self._merge_cost)

    def record_refit(self, seconds: float) -> None:
        self._total_seconds["fit_seconds"] += seconds
        self._refit_cost, self._last_refit_time = seconds, time.monotonic()

    def record_assessment(self, seconds: float) -> None:
        self._total_seconds["assessment_seconds"] += seconds
        self._assessment_cost, self._last_assessment_time = seconds, time.monotonic()

    def get_load_metrics(self, actor_count: int) -> dict[str, float]:
        """Return the server load entries of the status."""
        bias_age, min_seconds = time.monotonic() - self._last_refit_time, self.get_chunk_seconds(actor_count)[0]
        return self._total_seconds | {"bias_age_seconds": bias_age, "shortest_chunk_seconds": min_seconds}

    def get_chunk_seconds(self, actor_count: int) -> tuple[float, float]:
        """Return the minimum and maximum duration of a chunk."""
        min_seconds = actor_count * self._merge_cost / _MERGE_CPU_FRACTION
        return min_seconds, max(min_seconds, _DEFAULT_CHUNK_SECONDS, 30 * self._merge_cost)

    def get_heartbeat_timeout(self, actor_count: int) -> float:
        """Return the seconds without a heartbeat after which an actor is presumed dead."""
        return _HEARTBEAT_TIMEOUT_SECONDS + 2 * (self.get_chunk_seconds(actor_count)[1] + self._refit_cost)

    def is_refit_due(self, round_count: float, refit_delay_ratio: float) -> bool:
        """`round_count` is the new data in chunks per actor. `refit_delay_ratio` multiplies the last refit's cost."""
        elapsed = time.monotonic() - self._last_refit_time
        is_delay_over = elapsed >= self._refit_cost * refit_delay_ratio
        return is_delay_over and (round_count >= 0.5 or elapsed >= max(_MAX_BIAS_AGE_SECONDS, 50 * self._refit_cost))

    def is_assessment_due(self, is_scheduled: bool) -> bool:
        elapsed = time.monotonic() - self._last_assessment_time
        return elapsed >= (2 * self._assessment_cost if is_scheduled else max(2.0, 100 * self._assessment_cost))
