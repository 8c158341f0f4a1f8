"""`sandbox serve`, and the tokens that it accepts."""

from contextlib import AbstractContextManager
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import PolicyError
from .options import print_table

if TYPE_CHECKING:
    from .._server.store.tokens import Tokens

tokens = typer.Typer(help="Create, list and revoke the server's tokens.", no_args_is_help=True, rich_markup_mode=None)


def _option(name: str, metavar: str | None, meaning: str, **more: Any) -> Any:
    variable = f"SANDBOX_SERVER_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", metavar=metavar, envvar=variable, help=meaning, **more)


Database = Annotated[
    str | None, _option("database", "URL", "A PostgreSQL database that replicas share, in place of SQLite.")
]
Workspaces = Annotated[Path | None, _option("workspaces", "DIR", "Where workspaces are made.")]
User = Annotated[
    str | None, _option("user", "UID[:GID]", "Who owns workspaces and runs commands, if the server is root.")
]
KeyFile = Annotated[
    Path | None, _option("key-file", "FILE", "The key that encrypts tenants' variables; by default one is made.")
]


def require_extra() -> None:
    if not all(map(find_spec, ("alembic", "fastapi", "uvicorn", "prometheus_client", "mcp", "websockets"))):
        raise PolicyError("The server needs its extra: pip install 'workspace-sandbox[server]'")


def _tokens(database: str | None) -> "AbstractContextManager[Tokens]":
    require_extra()
    from .._server.records import open_tokens

    return open_tokens(database)


def serve(
    host: Annotated[str, _option("host", "ADDRESS", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "PORT", "0 picks a free one.", min=0, max=65535)] = 8000,
    policy: Annotated[
        list[str] | None,
        _option("policy", "[NAME=]FILE_OR_PRESET", "Offer a policy; repeatable. The first is the default."),
    ] = None,
    image: Annotated[str | None, _option("image", "IMAGE", "The image of policies that name none.")] = None,
    workspaces: Workspaces = None,
    user: User = None,
    limit: Annotated[list[str] | None, _option("limit", "NAME=VALUE", "Set a limit, as idle=5m; repeatable.")] = None,
    first_token: Annotated[
        Path | None, _option("first-token", "FILE", "If there has never been a token, make one and write it here.")
    ] = None,
    allow_uncontained: Annotated[
        bool, _option("allow-uncontained", None, "Accept policies that run outside a container, or as root.")
    ] = False,
    allow: Annotated[
        list[str] | None, _option("allow", "NAME", "Let tenants have root, public-ports or templates; repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _option("allow-origin", "ORIGIN", "Accept MCP requests with this Origin; repeatable.")
    ] = None,
    pool: Annotated[
        list[str] | None, _option("pool", "[NAME=]SIZE", "Keep this many sandboxes of a policy started; repeatable.")
    ] = None,
    port_domain: Annotated[
        str | None, _option("port-domain", "DOMAIN", "Let browsers reach a sandbox's ports at PORT-ID.DOMAIN.")
    ] = None,
    database: Database = None,
    advertise: Annotated[
        str | None, _option("advertise", "HOST[:PORT]", "Where other replicas reach this one.")
    ] = None,
    key_file: KeyFile = None,
) -> None:
    """Give tenants sandboxes over HTTP. Records and checkpoints are kept in SANDBOX_STATE_DIR."""
    require_extra()
    from .._server.settings import load_settings

    offered, further = policy or ["hosted", "untrusted"], (allow_origin or (), pool or (), port_domain, key_file)
    settings = load_settings(offered, limit or (), workspaces, user, image, allow_uncontained, *further, allow or ())
    from .._server import main

    main.serve(settings, host, port, first_token, database, advertise)


@tokens.command("create")
def create_token(
    tenant: Annotated[str | None, typer.Argument(help="Whose sandboxes it reaches.")] = None,
    e2b: Annotated[bool, typer.Option("--e2b", help="In the form of E2B's keys, which some SDKs insist on.")] = False,
    admin: Annotated[
        bool, typer.Option("--admin", help="An operator's: it sees and stops every sandbox, and opens none.")
    ] = False,
    database: Database = None,
) -> None:
    """Print a new token. Only its hash is kept."""
    if admin and (tenant is not None or e2b):
        raise typer.BadParameter("an operator's token has no tenant, and is not for E2B's SDKs. Give --admin alone.")
    if not admin and tenant is None:
        raise typer.BadParameter("name a tenant, or pass --admin for an operator's token.")
    with _tokens(database) as stored:
        print(stored.create_admin() if tenant is None else stored.create(tenant, for_e2b=e2b))


@tokens.command("list")
def list_tokens(database: Database = None) -> None:
    """Show each token's id, which is the 12 characters after its prefix."""
    with _tokens(database) as stored:
        rows = [(each.id, each.tenant, _when(each.created), _when(each.revoked)) for each in stored.all()]
    print_table(("ID", "TENANT", "CREATED", "REVOKED"), rows)


@tokens.command("revoke")
def revoke_token(token_id: Annotated[str, typer.Argument(metavar="ID")], database: Database = None) -> None:
    """Refuse a token, and those of single sandboxes that were made with it, from the next request on."""
    with _tokens(database) as stored:
        stored.revoke(token_id.strip().lower())


def _when(moment: float | None) -> str:
    return "" if moment is None else f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"
