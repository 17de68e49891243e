"""Failures, in the shape and the words that each protocol's clients look for."""

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from pyrite.client.gateway.decoding import Json
from pyrite.shared.errors import PyriteError

Error = PyriteError | HTTPException

STATUS = {"invalid": 400, "context_length": 400, "busy": 429, "unavailable": 503}
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def status_of(error: Error) -> int:
    return STATUS.get(error.code, 500) if isinstance(error, PyriteError) else error.status_code


def error_body(path: str, error: Error) -> Json:
    status = status_of(error)
    message = str(error) if isinstance(error, PyriteError) else error.detail
    overflow = isinstance(error, PyriteError) and error.code == "context_length"
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    # Agents shorten their history only if they find their vendor's words for an overflow.
    # Anthropic's are "prompt is too long", as the worker's message has them.
    if path.startswith("/v1/messages"):
        message = message.removeprefix("The ") if overflow else message
        kind = kind if status < 500 else "api_error"
        return {"type": "error", "error": {"type": kind, "message": message}}
    if path == "/infill":
        kind = "exceed_context_size_error" if overflow else kind
        return {"error": {"code": status, "message": message, "type": kind}}
    code = OPENAI_CODES.get(status)
    if overflow:
        code = "context_length_exceeded"
        message = f"This model's maximum context length is exceeded. {message}"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_response(path: str, error: Error) -> JSONResponse:
    status = status_of(error)
    retry = {"Retry-After": "2"} if status in (429, 503) else None
    headers = error.headers if isinstance(error, HTTPException) else retry
    return JSONResponse(error_body(path, error), status, headers)
