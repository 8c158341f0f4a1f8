"""The tables as they are now. `migrations` makes them so."""

from sqlalchemy import JSON, Column, Double, Integer, LargeBinary, MetaData, Table, Text

schema = MetaData()
tokens = Table(
    "tokens",
    schema,
    Column("id", Text, primary_key=True),
    Column("tenant", Text),
    Column("created", Double),
    Column("revoked", Double),
    Column("digest", LargeBinary),
)
sandboxes = Table(
    "sandboxes",
    schema,
    Column("id", Text, primary_key=True),
    Column("tenant", Text),
    Column("policy", Text),
    Column("created", Double),
    Column("expires", Double),
    Column("fresh", Integer),
    Column("doomed", Integer),
    Column("details", JSON),
    Column("holder", Text),  # a replica's id
    Column("variables", LargeBinary),  # encrypted
)
encryption = Table(  # it has one row, from a server's first start
    "encryption",
    schema,
    Column("fingerprint", LargeBinary, primary_key=True),  # of the key
    Column("is_erased", Integer),  # whether the plain text of earlier releases has left the database's files
)
sandbox_tokens = Table(
    "sandbox_tokens",
    schema,
    Column("digest", LargeBinary, primary_key=True),
    Column("sandbox", Text),
    Column("parent", Text),  # the tenant's token, whose revocation ends this one too
)
replicas = Table(
    "replicas",
    schema,
    Column("id", Text, primary_key=True),
    Column("address", Text),
    Column("until", Double),  # the end of its lease, by the database's clock
)
snapshots = Table(
    "snapshots",
    schema,
    Column("id", Text, primary_key=True),
    Column("tenant", Text),
    Column("policy", Text),
    Column("created", Double),
    Column("label", Text),
    Column("sandbox", Text),
    Column("size", Double),  # unset until every piece is stored
)
snapshot_pieces = Table(
    "snapshot_pieces",
    schema,
    Column("snapshot", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("data", LargeBinary),
)
templates = Table(
    "templates",
    schema,
    Column("id", Text, primary_key=True),
    Column("tenant", Text),
    Column("name", Text),
    Column("created", Double),
    Column("details", JSON),
)
tenants = Table(  # only those about which the operator has decided something
    "tenants",
    schema,
    Column("name", Text, primary_key=True),
    Column("stopped", Double),  # when
    Column("limits", JSON),  # those that differ from the server's
)
meters = Table(  # how far each sandbox's usage has been recorded, and how it stood then
    "meters",
    schema,
    Column("sandbox", Text, primary_key=True),
    Column("time", Double),
    Column("details", JSON),
)
readings = Table(  # the last minutes of each running sandbox
    "readings",
    schema,
    Column("sandbox", Text, primary_key=True),
    Column("time", Double, primary_key=True),
    Column("tenant", Text),
    Column("seconds", Double),  # since the reading before
    Column("cpu", Double),  # in cores
    Column("memory", Double),
    Column("disk", Double),
)
usage = Table(  # these outlive their sandboxes
    "usage",
    schema,
    Column("sandbox", Text, primary_key=True),
    Column("hour", Double, primary_key=True),  # its start
    Column("tenant", Text),
    Column("policy", Text),
    Column("metadata", JSON),
    Column("running_seconds", Double),
    Column("cpu_seconds", Double),
    Column("memory_gib_seconds", Double),
    Column("disk_gib_seconds", Double),
)
events = Table(  # denials and failures
    "events",
    schema,
    Column("id", Text, primary_key=True),
    Column("time", Double),
    Column("tenant", Text),  # empty for the server's own
    Column("kind", Text),
    Column("details", JSON),
)
