"""The server's routes, and who may use them."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tunesmith.config import ServeOptions
from tunesmith.config.commands import is_loopback
from tunesmith.data.formats.content import Json
from tunesmith.reports import pages
from tunesmith.server.bodies import ApiError, Body, ChatBody, TextBody
from tunesmith.server.completion import ChatCompletion, TextCompletion
from tunesmith.server.replies import Replies
from tunesmith.server.responses import ModelResponse, ResponsesBody
from tunesmith.server.scheduler import Scheduler, ServedModel

_BODY_BYTES, _BODY_BYTES_WITH_IMAGES = 2**20, 2**24
_Answer = ChatCompletion | TextCompletion | ModelResponse


def make_app(models: Sequence[ServedModel], scheduler: Scheduler, options: ServeOptions) -> FastAPI:
    """The application. Only `/v1` needs the key, so a report's address is a secret token."""
    key, by_name = options.api_key, {model.name: model for model in models}
    tokens = {model: secrets.token_urlsafe() for model in models}
    page, created, tokenizing = pages.render("chat"), int(time.time()), asyncio.Lock()
    reads_images = any(model.chat.processor for model in models)
    body_limit = _BODY_BYTES_WITH_IMAGES if reads_images else _BODY_BYTES

    async def check_origin(request: Request) -> None:
        """Any web page can reach loopback, directly or by DNS rebinding, and must be refused."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        try:
            is_known = bool(key) or is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            is_known = False
        if not is_known:
            message = "This server answers only to localhost. For other names, set its --api-key."
            raise ApiError(403, message, "host_not_allowed")
        if origin not in (None, f"http://{host}", f"https://{host}"):
            raise ApiError(403, "Other sites may not call this server.", "origin_not_allowed")

    async def check_key(request: Request) -> None:
        sent = request.headers.get("authorization", "").partition(" ")[2].encode("latin-1")
        if key and not secrets.compare_digest(sent, key.encode()):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_origin)])
    api = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])

    def named(name: str | None) -> ServedModel:
        if name and name not in by_name:
            message = f"There is no model {name[:200]!r}. Choose among: {', '.join(by_name)}."
            raise ApiError(404, message, "model_not_found", "model")
        return by_name[name] if name else models[0]

    def described(model: ServedModel) -> Json:
        usual = {"id": model.name, "object": "model", "created": created, "owned_by": "tunesmith"}
        report = model.report and f"reports/{tokens[model]}"
        own = {"parent": model.parent, "report": report, "vision": bool(model.chat.processor)}
        return usual | {"max_model_len": model.max_length} | own

    @api.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(described, models))})

    @api.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        return JSONResponse(described(named(name)))

    async def answer(kind: type[Body], answer_of: type[_Answer], request: Request) -> Response:
        body = kind.parse(await _content(request, body_limit))
        model, loop = named(body.model), asyncio.get_running_loop()
        async with tokenizing:
            replies = await asyncio.to_thread(Replies, body, model, loop)
        if not scheduler.submit(replies.pending):
            message = f"At most {options.max_queue:,} replies may wait. Try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded")
        if body.stream:
            events = _abandoned_after(answer_of(replies).events(), replies)
            return StreamingResponse(events, media_type="text/event-stream")
        watching = asyncio.create_task(_abandon_on_disconnect(request, replies))
        try:
            return JSONResponse(await answer_of(replies).whole())
        finally:
            watching.cancel()
            replies.abandon()

    api.post("/chat/completions")(partial(answer, ChatBody, ChatCompletion))
    api.post("/completions")(partial(answer, TextBody, TextCompletion))
    api.post("/responses")(partial(answer, ResponsesBody, ModelResponse))

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/")
    async def root() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": "frame-ancestors 'none'"})

    @app.get("/reports/{token}")
    def report(token: str) -> Response:
        path = next((model.report for model in models if tokens[model] == token), None)
        if not (path and path.exists()):
            raise ApiError(404, "There is no such report.")
        sandbox = {"Content-Security-Policy": "sandbox allow-scripts"}
        return HTMLResponse(path.read_bytes(), headers=sandbox)

    app.include_router(api)
    for refusal in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(refusal, _refused)
    return app


async def _content(request: Request, limit: int) -> bytes:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > limit:
            raise ApiError(413, f"A request may have at most {limit:,} bytes.")
    return bytes(content)


async def _abandoned_after(events: AsyncIterator[str], replies: Replies) -> AsyncIterator[str]:
    try:
        async for event in events:
            yield event
    finally:
        replies.abandon()


async def _abandon_on_disconnect(request: Request, replies: Replies) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    replies.abandon()


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. The API is under /v1.")
    refusal = error if isinstance(error, ApiError) else ApiError(400, "The request was cut short.")
    return JSONResponse(refusal.body, refusal.status)
