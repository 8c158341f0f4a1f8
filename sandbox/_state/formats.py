"""Every format that the package stores. `tests/samples` has a sample of each version, which must always open."""

from .records import Fields, Format


def _with_project(home: Fields) -> Fields:
    """Version 1 found a home by its workspace's path, and had no identity for the project."""
    return {**home, "project": ""}


def _without_tips(session: Fields) -> Fields:
    """Version 1 had the references of each repository here."""
    return {name: value for name, value in session.items() if name != "tips"}


# JSON records.
BACKUP = Format(1)  # of a server. It is the operator's own file, which nothing sweeps.
EXCHANGE_BASE = Format(1)
HOME = Format(2, {1: _with_project})
IMAGE = Format(1, remedy="Delete that file. An image is then pulled again, and a snapshot of one is lost.")
# An open sandbox now keeps a store instead. This is read only where an earlier release was killed.
OPEN_SANDBOX = Format(
    2,
    {1: _without_tips},
    remedy="An earlier sandbox's check cannot be finished. "
    "Look at the workspace's protected files yourself, and then delete that folder.",
)
RUNNING_SANDBOX = Format(1)  # It does not outlive its process, and so has no sample.
SET_ASIDE = Format(2)  # Version 2 can also list commits.
SNAPSHOT = Format(1)
TOOL_APPROVAL = Format(1)
VIEW = Format(2)  # Version 2 can have a name.

# Logs and databases, whose own modules upgrade them.
AUDIT_LOG = Format(1)
LEDGER = Format(1)
SERVER_DATABASE = Format(4)
STORE = Format(4)  # Versions 1 to 3 held only checkpoints.
