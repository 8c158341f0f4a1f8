"""The console: one page that calls the operator's routes. Its files are served as they are written here.

`app.js` signs in, picks a view by the address's fragment, and asks it for new data every few seconds. Each view has a
file. `dom.js` makes every element, and only ever from text, so nothing that a tenant or a sandbox wrote is parsed as
HTML. The content security policy has the browser enforce that too, and lets the page load nothing from elsewhere.
"""

from pathlib import Path

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse

router = APIRouter(include_in_schema=False)
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in Path(__file__).parent.iterdir() if path.suffix in _TYPES}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/console")
def console_page() -> Response:
    return console_file("index.html")


@router.get("/console/")
def console_with_a_slash() -> Response:
    """The page's addresses are relative, so that it also works below a proxy's prefix."""
    return RedirectResponse("../console")


@router.get("/console/{name}")
def console_file(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404)
    return Response(path.read_bytes(), media_type=_TYPES[path.suffix], headers=_HEADERS)
