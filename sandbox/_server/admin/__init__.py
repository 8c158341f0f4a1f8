"""What an operator sees and does: every tenant's sandboxes, their usage, denials and failures, and stopping them.

Nothing here reads a sandbox's files or asks a program inside it. The numbers are the engine's.

Each replica looks after the sandboxes that it holds (`monitor.py`). Every few seconds it measures them (`meter.py`),
stores what was denied or has failed (`events.py`), and ends the processes of stopped tenants. All of that goes to the
database, so any replica can answer for all. The routes in `reports.py` read it; a tenant gets the same routes under
/v1/tenant, narrowed to itself. Those in `actions.py` change something. `console` is a page that calls them.
"""
