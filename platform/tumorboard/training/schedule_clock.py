"""Measures a training run's progress toward its deadline."""

import time

from tumorboard.training.distributed import broadcast_from_rank_zero


class ScheduleClock:
    """The elapsed fraction of the time until `deadline`, equal on all ranks and continued after a resume.

    Reading the time is only meaningful once the device has finished its work, and the ranks must then agree
    on it. So the loop calls `measure` every few steps, and the steps in between extrapolate.
    """

    def __init__(self, deadline: float, step: int, fraction: float) -> None:
        self._deadline = deadline
        self._step, self._fraction = step, fraction  # at the last measurement
        self._fraction_per_step = 0.0
        self._time = time.time()

    def get_fraction(self, step: int) -> float:
        """Return the elapsed fraction before the zero-based `step`."""
        return self._fraction + self._fraction_per_step * (step - self._step)

    def measure(self, step: int) -> None:
        """Read the time before `step`. Every rank must call this."""
        now = time.time()
        increment = (1 - self._fraction) * (now - self._time) / max(self._deadline - self._time, 1e-3)
        increment = broadcast_from_rank_zero(min(max(increment, 0), 1 - self._fraction))
        self._fraction_per_step = increment / max(step - self._step, 1)
        self._step, self._fraction, self._time = step, self._fraction + increment, now
