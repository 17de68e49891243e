"""Who may call. The checks come before routing, so that no route can lack them."""

import hmac
import re
from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from pyrite.client.gateway.errors import error_response
from pyrite.shared.service.settings import Settings

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def guards(settings: Settings) -> list[Middleware]:
    origins = [origin.lower().rstrip("/") for origin in settings.allowed_origins]
    hosts = {_host_name(host) for host in (*LOOPBACK, settings.host, *settings.allowed_hosts)}
    return [
        Middleware(_guard, lambda request: _check_caller(request, hosts, origins)),
        # A browser's preflight cannot carry the key, so it is answered before the key is checked.
        Middleware(CORSMiddleware, origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
        Middleware(_guard, lambda request: _check_key(request, settings.api_key)),
    ]


def _guard(app: ASGIApp, check: Callable[[Request], None]) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check(Request(scope))
        except HTTPException as refusal:
            return await error_response(scope["path"], refusal)(scope, receive, send)
        await app(scope, receive, send)

    return guarded


def _host_name(host: str) -> str:
    """Without the port, which a tunnel or a container may change."""
    match = re.fullmatch(r"\[(.*)\](?::\d+)?|([^:]*):\d+", host)
    return ((match[1] or match[2] or "") if match else host).lower()


def _check_caller(request: Request, hosts: set[str], origins: list[str]) -> None:
    """A page that points its own name at this machine (DNS rebinding) still sends that name."""
    host = _host_name(request.headers.get("host", ""))
    if host not in hosts and host != request.scope["server"][0]:
        raise HTTPException(
            403, f"The host {host!r:.100} is not allowed. Add it to the allowed_hosts setting."
        )
    for origin in request.headers.getlist("origin"):
        if origin not in origins:
            raise HTTPException(
                403,
                f"The origin {origin!r:.100} is not allowed. "
                "Add it to the allowed_origins setting.",
            )


def _check_key(request: Request, key: str | None) -> None:
    if not key:
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = [request.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    if not any(hmac.compare_digest(one.encode("latin-1"), key.encode()) for one in offered):
        raise HTTPException(
            401,
            "The API key is missing or wrong. Send the api_key setting as a bearer token.",
            {"WWW-Authenticate": "Bearer"},
        )
