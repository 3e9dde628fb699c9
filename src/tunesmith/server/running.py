"""Starting and stopping the server: its socket, its weights and its two threads."""

import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from tunesmith.config import ServeOptions
from tunesmith.errors import ConfigError
from tunesmith.server.access import is_loopback
from tunesmith.server.models import Served, SharedBase, by_base
from tunesmith.server.scheduler import Scheduler

_GRACE_SECONDS = 2  # for open connections, once it is told to stop


class Server:
    """A running server. It stops at `close()`, or at the end of a `with` block."""

    url: str  # of the page; OpenAI's clients take it with `/v1` added
    models: list[str]

    def __init__(self, models: Sequence[Served], options: ServeOptions) -> None:
        import uvicorn  # no other command should wait for the web libraries

        from tunesmith.server.routes import make_app

        with ExitStack() as stack:
            listener = stack.enter_context(_listen(options))
            bases = [SharedBase(group, options, stack) for group in by_base(models)]
            scheduler = Scheduler(bases, options.max_batch, options.max_queue)
            config = uvicorn.Config(
                make_app(models, scheduler, options),
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
            http = uvicorn.Server(config)
            self._http = threading.Thread(target=http.run, args=([listener],), daemon=True)
            writer = threading.Thread(target=scheduler.run, daemon=True)
            for thread in (self._http, writer):
                thread.start()
                stack.callback(thread.join)
            stack.callback(setattr, http, "should_exit", True)
            stack.callback(scheduler.stop)
            self._stack = stack.pop_all()
        host = f"[{options.host}]" if ":" in options.host else options.host
        self.url = f"http://{host}:{listener.getsockname()[1]}"
        self.models = [model.name for model in models]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self) -> None:
        """Block until it has stopped."""
        while self._http.is_alive():
            self._http.join(0.5)  # Windows would not let Ctrl-C end a wait with no limit

    def close(self) -> None:
        """Stop serving. Replies that are being written end with an error."""
        self._stack.close()


def _listen(options: ServeOptions) -> socket.socket:
    if not (options.api_key or is_loopback(options.host)):
        raise ConfigError(
            f"On {options.host}, anyone who can reach this machine could use the models.",
            "Set TUNESMITH_API_KEY or --api-key to a secret, or leave --host out.",
        )
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=1024)
    except OSError as error:
        raise ConfigError(
            f"Port {options.port} of {options.host} cannot be used: {error.strerror}.",
            "Name another with --port, or check --host.",
        ) from None
