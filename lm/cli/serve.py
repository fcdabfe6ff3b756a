"""The command that serves a model."""

import logging
import signal
import threading

from absl.flags import FlagValues

from lm.serving import server
from lm.ui.flags import define, define_json, define_model, placement
from lm.ui.output import print_json, print_text

_log = logging.getLogger(__name__)


def define_serve(flags: FlagValues) -> None:
    define_model(flags)
    define(flags, "host", server.HOST, "Any but loopback needs a key, in $LM_API_KEY.")
    define(flags, "port", server.PORT, "0 takes a free one.")
    define(flags, "slots", server.SLOTS, "How many sequences are continued at once.")
    define(flags, "context", server.CONTEXT, "The most tokens of a prompt and its reply.")
    define(flags, "queue", server.QUEUE, "How many more sequences may wait.")
    define_json(flags)


def run_serve(flags: FlagValues) -> None:
    """Serve a language model or an embedder with OpenAI's API, and print the address.

    usage: lm serve --model=M [--host=127.0.0.1 --port=8000]

    After SIGTERM or Ctrl-C, running requests finish. A second one stops them too.
    """
    limits, stopped = (flags.slots, flags.context, flags.queue), threading.Event()
    loading = {"trust_code": flags.trust_code, **placement(flags)}
    with server.serve(flags.model, flags.host, flags.port, *limits, **loading) as address:
        usual = {
            n: signal.signal(n, lambda *_: stopped.set()) for n in (signal.SIGINT, signal.SIGTERM)
        }
        if flags.json:
            print_json({"url": address, "model": flags.model})
        else:
            print_text(f"Serving {flags.model} at {address}")
        print(end="", flush=True)
        while not stopped.wait(0.2):  # A signal that another thread took wakes no wait.
            pass
        for number, handler in usual.items():
            signal.signal(number, handler)
        _log.info("Letting the running requests finish.")
