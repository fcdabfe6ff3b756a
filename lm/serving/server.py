"""Starts and stops the server."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any

from lm import storage
from lm.errors import UserError, import_extra, require
from lm.inference import TextModel
from lm.saved.loading import load
from lm.saved.vectors import load_embedder

KEY_VARIABLE = "LM_API_KEY"
HOST, PORT, SLOTS, CONTEXT, QUEUE = "127.0.0.1", 8000, 8, 4096, 128

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def serve(
    model: Any,
    host: str = HOST,
    port: int = PORT,
    slots: int = SLOTS,
    context: int = CONTEXT,
    queue: int = QUEUE,
    **loading: Any,
) -> Iterator[str]:
    """Within it, OpenAI's API is served at the address that it gives. Requests finish at its end.

    Args:
      model: A language model or an embedder, or its name, with the `loading` of `lm.load`.
      host: Any but loopback needs a key, in the environment's `LM_API_KEY`.
      port: 0 takes a free one.
      slots: How many sequences are continued at once.
      context: The most tokens of a prompt and its reply.
      queue: How many more sequences may wait.
    """
    uvicorn, _ = import_extra("uvicorn", "serve"), import_extra("fastapi", "serve")
    from lm.serving.app import is_loopback, make_app
    from lm.serving.engine import Engine

    key = os.environ.get(KEY_VARIABLE, "").strip()
    require(
        key or is_loopback(host),
        f"Others can reach {host or 'that address'}, so the server needs a key. Set {KEY_VARIABLE} "
        "in the environment, and give it to clients as their API key.",
    )
    require(0 <= port < 1 << 16, f"The port must be from 0 to 65535, not {port}.")
    require(1 <= slots <= 1024, f"slots must be from 1 to 1024, not {slots}.")
    require(2 <= context <= 1_000_000, f"context must be from 2 to 1,000,000, not {context}.")
    require(queue >= 0, f"queue must be 0 or more, not {queue}.")
    with _bound(host, port) as listener, contextlib.ExitStack() as stack:
        is_name = isinstance(model, str | os.PathLike)
        name, served = (str(model), _load(model, loading)) if is_name else (model.name, model)
        _log.info("Compiling, so that no request has to.")
        if isinstance(served, TextModel):
            served = stack.enter_context(Engine(served, slots, context, queue))
        else:
            require(
                hasattr(served, "embed"), f"{name} is neither a language model nor an embedder."
            )
            longest = getattr(served, "context", 1) * 3 // 4  # Halving it meets every bucket.
            lengths = (longest >> halvings for halvings in range(longest.bit_length()))
            served.embed(["", *(" ".join("a" * length) for length in lengths)])
        app = make_app(name, served, key, queue)
        # Its own `log_config` would close the handlers of the program round it.
        quiet = {"log_config": None, "log_level": "error"}
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", **quiet))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        listener.listen()
        thread.start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


def _load(name: storage.PathLike, loading: dict[str, Any]) -> Any:
    model = load(name, **loading)
    is_served = isinstance(model, TextModel) or hasattr(model, "embed")
    return model if is_served else load_embedder(name, **loading)


@contextlib.contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """Before the model loads, so that a port in use is found at once. It listens only later."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except OSError as error:
            raise UserError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Give another --host or --port."
            ) from error
        yield listener
