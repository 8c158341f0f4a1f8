"""Former names of what is in `fetch.py` and `host.py`."""

from .fetch import open_fetch, opened_host
from .host import checkouts_of

__all__ = ["checkouts_of", "handover", "opened_host"]

handover = open_fetch
