"""Former names of what is in `held.py`."""

from .held import held_reference, short_name

keeper = held_reference
short = short_name
