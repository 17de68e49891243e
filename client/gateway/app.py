"""The routes."""

import time
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pyrite.client.gateway.decoding import Json, convert
from pyrite.client.gateway.errors import error_response
from pyrite.client.gateway.guard import guards
from pyrite.client.gateway.http_connection import Accounting
from pyrite.client.gateway.intake import read
from pyrite.client.gateway.memory.accounts import Ledger
from pyrite.client.gateway.protocols.body import Body, refuse_unsupported
from pyrite.client.gateway.protocols.chat import ChatBody, ChatReply
from pyrite.client.gateway.protocols.completions import CompletionBody, CompletionReply
from pyrite.client.gateway.protocols.infill import InfillBody, InfillReply
from pyrite.client.gateway.protocols.messages import MessagesBody, MessagesReply
from pyrite.client.gateway.protocols.reply import ProtocolReply
from pyrite.client.gateway.protocols.responses import ResponsesBody
from pyrite.client.gateway.protocols.responses_reply import ResponsesReply
from pyrite.client.gateway.relay import Relay
from pyrite.client.gateway.upstream import Exchange, Upstream
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Tokenize
from pyrite.shared.service.settings import Settings

PROTOCOLS: dict[str, tuple[type[Body], type[ProtocolReply[Any]]]] = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/responses": (ResponsesBody, ResponsesReply),
    "/v1/messages": (MessagesBody, MessagesReply),
    "/infill": (InfillBody, InfillReply),
}

B = TypeVar("B", bound=Body)


def build_app(service: Upstream, settings: Settings, ledger: Ledger) -> Starlette:
    api = Endpoints(service)
    routes = [
        Route(path, partial(api.generate, *kinds), methods=["POST"])
        for path, kinds in PROTOCOLS.items()
    ] + [
        Route("/v1/messages/count_tokens", api.count_tokens, methods=["POST"]),
        Route("/v1/models", api.models),
        Route("/v1/models/", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/health", api.health),
        Route("/metrics", api.scrape),
        Route("/", api.health),  # Claude Code probes it
    ]
    failures = (PyriteError, HTTPException, ClientDisconnect, Exception)
    handlers: dict[Any, Any] = dict.fromkeys(failures, _refuse)
    middleware = [*guards(settings), Middleware(Accounting, ledger)]
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


class Endpoints:
    def __init__(self, service: Upstream) -> None:
        self.service = service

    async def generate(
        self, kind: type[B], reply: type[ProtocolReply[B]], request: Request
    ) -> Response:
        model = await self.service.model()

        def translate(fields: Json) -> tuple[Exchange, ProtocolReply[B]]:
            body = _body(fields, kind)
            return Exchange(body.request(), self.service.home), reply(body, model)

        exchange, answer = await read(request, translate)
        return Relay(exchange, answer, self.service)

    async def count_tokens(self, request: Request) -> Response:
        def translate(fields: Json) -> Exchange:
            return Exchange(Tokenize(_body(fields, MessagesBody).chat()), self.service.home)

        exchange = await read(request, translate)
        count = await self.service.count_tokens(exchange, request.state.account)
        return JSONResponse({"input_tokens": count})

    async def models(self, request: Request) -> Response:
        card = await self._card()
        page = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
        return JSONResponse({"object": "list", "data": [card], **page})

    async def model(self, request: Request) -> Response:
        """Every name stands for the one model, as it does in a request."""
        return JSONResponse(await self._card())

    async def health(self, request: Request) -> Response:
        try:
            status = await self.service.status()
        except PyriteError as error:
            return JSONResponse({"status": "unavailable", "message": str(error)}, 503)
        if status.state == "ready":
            return JSONResponse({"status": "ok"})
        if status.fault is not None:
            return JSONResponse({"status": "fault", "message": status.fault}, 503)
        return JSONResponse({"status": status.state}, 503)

    async def scrape(self, request: Request) -> Response:
        text = self.service.metrics.render(await self.service.status())
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _card(self) -> Json:
        """OpenAI's fields and Anthropic's, since both list models at one address."""
        status, name = await self.service.status(), await self.service.model()
        started = int(time.time() - status.uptime_seconds)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "pyrite",
            "max_model_len": status.context,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": status.context,
        }


def _body(fields: Json, kind: type[B]) -> B:
    refuse_unsupported(fields)
    return convert(fields, kind)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 404:
        served = ", ".join(PROTOCOLS)
        error.detail = f"Pyrite has no route {path!r:.100}. Check the base URL. It has {served}."
    elif isinstance(error, HTTPException) and error.status_code == 405:
        methods = (error.headers or {})["Allow"]
        error.detail = f"This route does not take {request.method}. Use {methods}."
    if not isinstance(error, PyriteError | HTTPException):
        error = PyriteError("The gateway failed. See `pyrite-client logs`.", "internal")
    return error_response(path, error)
