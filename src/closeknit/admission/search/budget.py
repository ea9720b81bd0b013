"""The search is NP-hard at worst, so it counts steps. Unlike a clock, that repeats exactly."""

DEFAULT_STEPS = 1_500_000  # a step is about one NUMA node looked at once


class UndecidedError(Exception):
    """Says why there is no answer. It never stands for a refusal."""


class Budget:
    def __init__(self, steps: int = DEFAULT_STEPS) -> None:
        self.left = steps

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise UndecidedError("The search used up its steps.")
