"""The server's routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tunesmith.config import ServeOptions
from tunesmith.data.formats.content import Json
from tunesmith.reports import pages
from tunesmith.server.access import Access
from tunesmith.server.answers import Answer
from tunesmith.server.models import Served
from tunesmith.server.protocol import ApiError, Body, ChatBody, TextBody
from tunesmith.server.scheduler import QueueFullError, Scheduler

MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES = 2**20, 2**24


def make_app(models: Sequence[Served], scheduler: Scheduler, options: ServeOptions) -> FastAPI:
    """The application. The page needs no key, and only `/v1/models` tells a report's address."""
    access, by_name = Access(options.api_key), {model.name: model for model in models}
    tokens = {model: secrets.token_urlsafe() for model in models}
    page, created, tokenizing = pages.render("chat"), int(time.time()), asyncio.Lock()
    reads_images = any(model.chat.processor for model in models)

    async def from_here(request: Request) -> None:
        access.check_origin(request.headers)

    async def with_the_key(request: Request) -> None:
        access.check_key(request.headers)

    app = FastAPI(openapi_url=None, dependencies=[Depends(from_here)])
    api = APIRouter(prefix="/v1", dependencies=[Depends(with_the_key)])

    def named(name: str | None) -> Served:
        if name and name not in by_name:
            message = f"There is no model {name[:200]!r}. Choose among: {', '.join(by_name)}."
            raise ApiError(404, message, "model_not_found", "model")
        return by_name[name] if name else models[0]

    def described(model: Served) -> Json:
        usual = {"id": model.name, "object": "model", "created": created, "owned_by": "tunesmith"}
        report = model.report and f"reports/{tokens[model]}"
        length = model.max_length(options)
        own = {"parent": model.parent, "report": report, "vision": bool(model.chat.processor)}
        return usual | {"max_model_len": length} | own

    async def complete(request: Request, kind: type[Body]) -> Response:
        body = kind.parse(
            await _content(request, MAX_BODY_BYTES_WITH_IMAGES if reads_images else MAX_BODY_BYTES)
        )
        model, loop = named(body.model), asyncio.get_running_loop()
        async with tokenizing:
            answer = await asyncio.to_thread(Answer, body, model, model.max_length(options), loop)
        try:
            scheduler.submit(answer.jobs)
        except QueueFullError:
            message = f"At most {options.max_queue:,} replies may wait. Try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded") from None
        if body.stream:
            return StreamingResponse(_streamed(answer), media_type="text/event-stream")
        watching = asyncio.create_task(_abandon_on_disconnect(request, answer))
        try:
            return JSONResponse(await answer.whole())
        finally:
            watching.cancel()
            answer.abandon()

    @api.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(described, models))})

    @api.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        return JSONResponse(described(named(name)))

    @api.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(request, ChatBody)

    @api.post("/completions")
    async def text(request: Request) -> Response:
        return await complete(request, TextBody)

    @app.get("/")
    async def root() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": "frame-ancestors 'none'"})

    @app.get("/reports/{token}")
    def report(token: str) -> Response:
        path = next((model.report for model, its in tokens.items() if its == token), None)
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


async def _streamed(answer: Answer) -> AsyncIterator[str]:
    try:
        async for event in answer.events():
            yield event
    finally:
        answer.abandon()


async def _abandon_on_disconnect(request: Request, answer: Answer) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    answer.abandon()


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. The API is under /v1.")
    refusal = error if isinstance(error, ApiError) else ApiError(400, "The request was cut short.")
    return JSONResponse(refusal.body, refusal.status)
