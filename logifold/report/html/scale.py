"""From a plot's values to percentages of its frame."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    """One axis, with its round ticks."""

    low: float
    high: float
    ticks: list[float]

    @staticmethod
    def around(low: float, high: float, least_step: float, ceiling: float = math.inf) -> "Scale":
        """The tightest axis of round ticks that holds both ends.

        >>> Scale.around(0.84, 0.997, 0.001, ceiling=1).ticks
        [0.8, 0.85, 0.9, 0.95, 1.0]
        """
        rough = max((high - low) / 5, least_step)
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        if first == last:
            first, last = (first - 1, last) if high >= ceiling else (first, last + 1)
        return Scale(first * step, last * step, [round(place * step, 9) for place in range(first, last + 1)])

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)
