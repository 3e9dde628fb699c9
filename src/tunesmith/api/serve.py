"""`serve`: naming the models and their bases, and starting and stopping the server."""

import logging
import os
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from tunesmith.config import ServeOptions
from tunesmith.config.commands import is_loopback
from tunesmith.config.keywords import ServeKeywords
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.sources.find import PathLike
from tunesmith.errors import ConfigError
from tunesmith.models.sources import Target
from tunesmith.reports import terminal
from tunesmith.runs.folder import require_finished
from tunesmith.setup.preprocessing import chat_format

if TYPE_CHECKING:
    from tunesmith.server.scheduler import ServedModel
    from tunesmith.setup.saved_model import SavedModel

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2  # for open connections, once the server is told to stop
_USUAL_LENGTH = 4096


class Server:
    """A running server. It stops at `close()`, or at the end of a `with` block."""

    url: str  # of the chat page; OpenAI's clients take it with `/v1` added
    models: list[str]

    def __init__(self, models: "list[ServedModel]", options: ServeOptions) -> None:
        import uvicorn  # no other command should wait for the web libraries

        from tunesmith.server.routes import make_app
        from tunesmith.server.scheduler import Scheduler

        with ExitStack() as stack:
            listener = stack.enter_context(_listen(options.host, options.port))
            scheduler = Scheduler(models, options, stack)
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
            for thread in (self._http, threading.Thread(target=scheduler.run, daemon=True)):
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
        """Block until the server has stopped."""
        while self._http.is_alive():
            self._http.join(0.5)  # Windows would not let Ctrl-C end a wait with no limit

    def close(self) -> None:
        """Stop serving. Replies that are being written end with an error."""
        self._stack.close()


@terminal.showing()
def serve(
    targets: PathLike | Iterable[PathLike], *, block: bool = True, **options: Unpack[ServeKeywords]
) -> Server:
    """Serve models through OpenAI's API, with a chat page, until Ctrl-C.

    With `block=False` it returns at once, and the server runs in the background.
    """
    chosen = ServeOptions.parse({"api_key": os.environ.get("TUNESMITH_API_KEY") or None, **options})
    names = [targets] if isinstance(targets, str | os.PathLike) else list(targets)
    if not names:
        raise ConfigError("No model was named.", "Name a run, an adapter or a model.")
    if not (chosen.api_key or is_loopback(chosen.host)):
        raise ConfigError(
            f"On {chosen.host}, anyone who can reach this machine could use the models.",
            "Set TUNESMITH_API_KEY or --api-key to a secret, or leave --host out.",
        )
    from tunesmith.setup.saved_model import SavedModel

    models = _served({os.fspath(name): SavedModel.open(name, chosen) for name in names}, chosen)
    server = Server(list(models), chosen)
    log.info(f"Models: {', '.join(server.models)}")
    log.info(f"Chat:   {server.url}\nAPI:    {server.url}/v1" + "\nCtrl-C stops it." * block)
    if block:
        with server, suppress(KeyboardInterrupt):
            server.wait()
    return server


def _served(models: "dict[str, SavedModel]", options: ServeOptions) -> "Iterator[ServedModel]":
    """Each model, and then each base. A base is prompted like the first model tuned from it."""
    from tunesmith.exporters.job import base_of

    bases = {n: base_of(m.target, m.run) if options.base else None for n, m in models.items()}
    names = _names([*models, *(base.base.name for base in bases.values() if base)])
    for given, model in models.items():
        require_finished(model.name)
        model.prompting.remark_on_system(given)
        served = _served_as(names[given], model.target, model.chat, model, options)
        if model.run and model.run.report.exists():
            served.report = model.run.report
        if base := bases[given]:
            served.parent = names[base.base.name]
        yield served
    taken = {names[given] for given in models}
    for given, base in bases.items():
        if base and (name := names[base.base.name]) not in taken:
            taken.add(name)
            chat = models[given].prompting.dated(chat_format(base))
            yield _served_as(name, base, chat, models[given], options)


def _names(given: list[str]) -> dict[str, str]:
    """A Hub id stays as it is. A folder goes by its last name, unless another folder shares it."""
    folders = {n: Path(n).expanduser().resolve() for n in given if Path(n).expanduser().is_dir()}
    last = [path.name for path in set(folders.values())]
    short = {name: path.name for name, path in folders.items() if last.count(path.name) == 1}
    return {name: short.get(name, name) for name in given}


def _served_as(
    name: str, target: Target, chat: ChatFormat, tuned: "SavedModel", options: ServeOptions
) -> "ServedModel":
    """`target` with the prompts of `tuned`. The default length stops before RoPE would rescale."""
    from tunesmith.models.forward.base import rope_thresholds
    from tunesmith.server.scheduler import ServedModel

    context, asked = target.base.context, options.max_length
    if context and asked and asked > context:
        raise ConfigError(f"{name} has room for {context:,} tokens.", "Lower --max-length.")
    limits = [_USUAL_LENGTH, context or _USUAL_LENGTH, *rope_thresholds(target.base.text_config)]
    return ServedModel(name, target, chat, tuned.prompting, tuned.precision, asked or min(limits))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise ConfigError(
            f"Port {port} of {host} cannot be used: {error.strerror}.",
            "Name another with --port, or check --host.",
        ) from None
