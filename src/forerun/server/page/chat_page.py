"""Serves the chat page, assembled into one file that loads nothing from elsewhere."""

import functools
from pathlib import Path

import jinja2
from starlette.responses import Response

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)


@functools.cache
def _html() -> str:
    folder = Path(__file__).parent
    page = jinja2.Environment(loader=jinja2.FileSystemLoader(folder)).get_template("index.html")
    return page.render(library=(folder / "markdown-it/markdown-it.umd.min.js").read_text("utf-8"))


async def chat_page() -> Response:
    return Response(
        _html(),
        headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY},
        media_type="text/html",
    )
