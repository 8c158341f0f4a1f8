"""A report of progress that takes the place of the one before it."""

_WIDTH = 20


class Bar(str):
    """To a log it is one more line. A terminal draws it over the last, until it `is_done`."""

    is_done: bool

    def __new__(cls, label: str, percent: int) -> "Bar":
        filled = "#" * (_WIDTH * percent // 100)
        bar = super().__new__(cls, f"{label} [{filled:{_WIDTH}}] {percent}%")
        bar.is_done = percent == 100
        return bar
