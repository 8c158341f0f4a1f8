"""The HTTP API, with one module for each kind of thing. `common.py` finds the caller's own sandbox for them."""
