"""Access control: only a same-origin request to a loopback host, with the access token, is served."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 10_000
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")  # any port, since an SSH tunnel can change it
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AuthMiddleware:
    """Requires the token as the first path segment, and adds security headers.

    The token is not a cookie, because browsers send cookies to every port of a host.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        rejection = self._find_rejection(scope)
        app = PlainTextResponse(*rejection) if rejection else self._app
        await app(scope, receive, send_with_headers)

    def _find_rejection(self, scope: Scope) -> tuple[str, int] | None:
        """Return the message and status code with which to reject a request, or None to serve it."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _LOOPBACK_HOST.fullmatch(host):
            return "The Host header must be 127.0.0.1 or localhost.", 403
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return "Cross-origin requests are rejected.", 403
        request_token = scope["path"][1:].partition("/")[0].encode(errors="replace")
        if not secrets.compare_digest(request_token, self._token):
            return "Invalid access token. Open the URL that the current `easylens review` run printed.", 403
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return f"A request body needs a Content-Length of at most {MAX_BODY_BYTES:,} bytes.", 413
        return None
