"""Whether a caller may act as another user than that of commands."""

from .._base.errors import DeniedError
from .sections import Container


def require_user_allowed(container: Container, user: str) -> None:
    if not container.other_users and user != container.user:
        raise DeniedError(
            "This sandbox runs everything as its own user (container.other_users). "
            "On a server, the operator can turn root on with --allow root.",
            code="not_allowed",
        )
