"""The routes of OpenAI's API, and who may use them."""

import asyncio
import base64
import contextlib
import hmac
import ipaddress
import json
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import numpy as np
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lm.errors import UserError
from lm.serving.engine import Engine, Full, Update
from lm.serving.replies import ChatCompletion, Completion, Json, Reply
from lm.serving.requests import Body, ChatBody, CompletionBody, EmbeddingBody, Refusal

MOST_BYTES = 1 << 21  # Of a body.
BODY_SECONDS = 30  # For it to arrive.
TEXTS_AT_ONCE = 128  # To embed. Between two such groups, the other requests have their turn.
GONE = 499  # The status of a reply that no client waits for.

Parsed = TypeVar("Parsed", bound=Body)


def make_app(name: str, served: Any, key: str, queue: int) -> FastAPI:
    """`served` is an `Engine` or an embedder. With no `key`, only loopback's names reach it."""

    async def guard(request: Request) -> None:
        _check_caller(request, key)

    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "lm"}
    embedding, embeddings_asked = asyncio.Lock(), set[Request]()

    def require_model(asked: str) -> None:
        if asked != name:
            raise Refusal(
                404, f"This server has only the model {name}.", "model", "model_not_found"
            )

    async def parsed(request: Request, kind: type[Parsed]) -> Parsed:
        if isinstance(served, Engine) == (kind is EmbeddingBody):
            use = "completions" if isinstance(served, Engine) else "embeddings"
            raise Refusal(400, f"{name} gives only {use}. Use /v1/{use}.", "model")
        body = await asyncio.to_thread(kind.parse, await _content(request))
        require_model(body.model)
        return body

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        require_model(model)
        return JSONResponse(card)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _answer(request, Completion, served, await parsed(request, CompletionBody))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await _answer(request, ChatCompletion, served, await parsed(request, ChatBody))

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await parsed(request, EmbeddingBody)
        if len(embeddings_asked) > queue:
            raise _busy()
        embeddings_asked.add(request)
        texts, vectors = [body.input] if isinstance(body.input, str) else body.input, []
        try:
            for first in range(0, len(texts), TEXTS_AT_ONCE):
                async with embedding:
                    if await request.is_disconnected():
                        return Response(status_code=GONE)
                    group = texts[first : first + TEXTS_AT_ONCE]
                    vectors.append(await asyncio.to_thread(served.embed, group))
        finally:
            embeddings_asked.remove(request)
        return await asyncio.to_thread(_embedded, served, body, texts, np.vstack(vectors))

    for kind in (Refusal, UserError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def _check_caller(request: Request, key: str) -> None:
    """A page sends its `Origin` or, if its name was pointed at this machine, that as `Host`."""
    host = request.headers.get("host", "")
    if request.headers.get("origin", f"//{host}").partition("//")[2] != host:
        raise Refusal(403, "A web page on another origin may not use this server.")
    if key:
        given = request.headers.get("authorization", "").encode("latin-1")
        if not hmac.compare_digest(given[:7].lower() + given[7:], f"bearer {key}".encode()):
            message = "Give the server's LM_API_KEY as the API key."
            raise Refusal(401, message, code="invalid_api_key")
    elif not is_loopback(host[1:].partition("]")[0] if "[" in host else host.partition(":")[0]):
        raise Refusal(403, "With no LM_API_KEY, address the server as 127.0.0.1 or localhost.")


async def _content(request: Request) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise Refusal(415, "Send the body with Content-Type: application/json.")
    too_large = Refusal(413, f"The body may have {MOST_BYTES:,} bytes. Send less at once.")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                content += part
                if len(content) > MOST_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    return bytes(content)


async def _answer(request: Request, kind: type[Reply], engine: Any, body: Any) -> Response:
    loop, updates = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Update]]()

    def report(index: int, update: Update) -> None:
        with contextlib.suppress(RuntimeError):  # The server was stopped by force.
            loop.call_soon_threadsafe(updates.put_nowait, (index, update))

    reply = await asyncio.to_thread(kind, engine, body)
    try:
        engine.submit(jobs := reply.jobs(report))
    except Full:
        raise _busy() from None

    async def watch() -> None:
        """The server also says that a client is gone once its reply has been sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        for job in jobs:
            job.cancelled = True
        updates.put_nowait((0, Update(error=ClientDisconnect())))

    request.state.watcher = asyncio.create_task(watch())

    async def each() -> AsyncIterator[tuple[int, Update]]:
        left = len(jobs)
        while left:
            index, update = await updates.get()
            if update.error:
                raise update.error if isinstance(update.error, _EXPLAINED) else _failure()
            left -= bool(update.finish)
            yield index, update

    async def events() -> AsyncIterator[str]:
        try:
            async for index, update in each():
                if update.prompt:  # Spelling all its tokens would hold up the other requests.
                    yield _event(await asyncio.to_thread(reply.chunk, index, update))
                else:
                    yield _event(reply.chunk(index, update))
            if body.stream_options.include_usage:
                yield _event(reply.usage_chunk())
        except (Refusal, *_EXPLAINED) as error:
            yield _event(_refusal(error).body())
        yield "data: [DONE]\n\n"

    if body.stream:
        return StreamingResponse(events(), media_type="text/event-stream")
    async for index, update in each():
        reply.add(index, update)
    return await asyncio.to_thread(lambda: JSONResponse(reply.whole()))


def _embedded(model: Any, body: EmbeddingBody, texts: list[str], vectors: np.ndarray) -> Response:
    vectors, tokenizer = vectors.astype("<f4"), getattr(model, "tokenizer", None)
    as_text = body.encoding_format == "base64"
    values = [base64.b64encode(v.tobytes()).decode() if as_text else v.tolist() for v in vectors]
    data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(values)]
    count = sum(len(tokenizer.framed(text) if tokenizer else text.split()) for text in texts)
    usage = {"prompt_tokens": count, "total_tokens": count}
    return JSONResponse({"object": "list", "data": data, "model": body.model, "usage": usage})


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"


_EXPLAINED = (UserError, ClientDisconnect)


def _busy() -> Refusal:
    return Refusal(429, "The server's queue is full. Try again shortly.", code="queue_full")


def _failure() -> Refusal:
    return Refusal(500, "The server failed. Its log says where.")


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"{error.detail}. The routes are OpenAI's, under /v1.")
    if isinstance(error, _EXPLAINED):
        return Refusal(400 if isinstance(error, UserError) else GONE, str(error))
    return error if isinstance(error, Refusal) else _failure()


async def _error_response(request: Request, error: Exception) -> Response:
    refusal = _refusal(error)
    headers = {"Retry-After": "1"} if refusal.status == 429 else None
    return JSONResponse(refusal.body(), refusal.status, headers)
