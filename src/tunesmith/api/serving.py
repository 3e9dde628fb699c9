"""`serve`: naming the models, with the bases that they were tuned from, and starting the server."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from tunesmith.api.results import Model
from tunesmith.config import ServeOptions
from tunesmith.config.keywords import ServeKeywords
from tunesmith.data.sources.find import PathLike
from tunesmith.errors import ConfigError
from tunesmith.reports import terminal
from tunesmith.runs.folder import require_finished, run_around
from tunesmith.server.models import Served
from tunesmith.server.running import Server
from tunesmith.setup.preprocessing import chat_format

log = logging.getLogger(__name__)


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
    models = _served({os.fspath(name): Model(name) for name in names}, chosen.base)
    server = Server(list(models), chosen)
    log.info(f"Models: {', '.join(server.models)}")
    log.info(f"Chat:   {server.url}\nAPI:    {server.url}/v1" + "\nCtrl-C stops it." * block)
    if block:
        with server, suppress(KeyboardInterrupt):
            server.wait()
    return server


def _served(models: dict[str, Model], with_bases: bool) -> Iterator[Served]:
    """Each model, and then each base, which is prompted as its first tuned model is."""
    bases = {given: model._base() if with_bases else None for given, model in models.items()}
    names = _names([*models, *(base.base.name for base in bases.values() if base)])
    for given, model in models.items():
        require_finished(model._name)
        run, base = run_around(model._name), bases[given]
        report = run.report if run and run.report.exists() else None
        parent = names[base.base.name] if base else None
        trained, precision = model._prompting, model._precision
        trained.remark_on_system(given)
        yield Served(names[given], model._target, model._chat, trained, report, parent, precision)
    taken = {names[given] for given in models}
    for given, base in bases.items():
        if base and (name := names[base.base.name]) not in taken:
            taken.add(name)
            trained, precision = models[given]._prompting, models[given]._precision
            chat = trained.dated(chat_format(base))
            yield Served(name, base, chat, trained, precision=precision)


def _names(given: list[str]) -> dict[str, str]:
    """A Hub id stays as it is, and a folder goes by its last name unless another shares that."""
    folders = {n: Path(n).expanduser().resolve() for n in given if Path(n).expanduser().is_dir()}
    last = [path.name for path in set(folders.values())]
    short = {name: path.name for name, path in folders.items() if last.count(path.name) == 1}
    return {name: short.get(name, name) for name in given}
