"""The routes."""

import time
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pyrite.client.gateway.body import Body
from pyrite.client.gateway.chat import ChatBody, ChatReply
from pyrite.client.gateway.completions import CompletionBody, CompletionReply
from pyrite.client.gateway.decoding import Json, convert, read_json
from pyrite.client.gateway.errors import error_response
from pyrite.client.gateway.guard import guards
from pyrite.client.gateway.infill import InfillBody, InfillReply
from pyrite.client.gateway.messages import MessagesBody
from pyrite.client.gateway.messages_reply import MessagesReply
from pyrite.client.gateway.metrics import Metrics, is_healthy
from pyrite.client.gateway.relay import Relay
from pyrite.client.gateway.reply import Reply
from pyrite.client.gateway.responses import ResponsesBody
from pyrite.client.gateway.responses_reply import ResponsesReply
from pyrite.client.gateway.service import Service
from pyrite.client.gateway.unsupported import refuse_unsupported
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Tokens
from pyrite.shared.requests import Tokenize
from pyrite.shared.settings import Settings

PROTOCOLS: dict[str, tuple[type[Body], type[Reply[Any]]]] = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/responses": (ResponsesBody, ResponsesReply),
    "/v1/messages": (MessagesBody, MessagesReply),
    "/infill": (InfillBody, InfillReply),
}

B = TypeVar("B", bound=Body)


def build_app(service: Service, settings: Settings) -> Starlette:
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
    handlers: dict[Any, Any] = dict.fromkeys(
        (PyriteError, HTTPException, ClientDisconnect, Exception), _refuse
    )
    return Starlette(routes=routes, middleware=guards(settings), exception_handlers=handlers)


class Endpoints:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.metrics = Metrics()

    async def generate(self, kind: type[B], reply: type[Reply[B]], request: Request) -> Response:
        body = await _read(request, kind)
        generate = body.request()
        model = await self.service.model()
        return Relay(self.service, self.metrics, generate, reply(body, model), body.stream)

    async def count_tokens(self, request: Request) -> Response:
        body = await _read(request, MessagesBody)
        answer = await self.service.ask(Tokenize(body.chat()), Tokens)
        return JSONResponse({"input_tokens": len(answer.tokens)})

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
        if is_healthy(status):
            return JSONResponse({"status": "ok"})
        if status.fault is not None:
            return JSONResponse({"status": "fault", "message": status.fault}, 503)
        return JSONResponse({"status": status.state}, 503)

    async def scrape(self, request: Request) -> Response:
        text = self.metrics.render(await self.service.status())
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


async def _read(request: Request, kind: type[B]) -> B:
    fields = await read_json(request)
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
