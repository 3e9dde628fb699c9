"""The command line: parse, call the API, print. Nothing here imports torch."""

import gc
import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from typing import Any

from cyclopts import CycloptsError, UnusedCliTokensError
from cyclopts.help import DefaultFormatter

import tunesmith
from tunesmith.cli import commands, output
from tunesmith.cli.aliases import take_aliases
from tunesmith.cli.commands import app
from tunesmith.cli.flags import OPTIONS, TRAINING, CommonHelp
from tunesmith.config.aliases import aliases_for
from tunesmith.config.translating import translate
from tunesmith.errors import ConfigError, RewardError, TunesmithError, shell_word
from tunesmith.reports import terminal

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0 when done, 2 when the user can mend it, and otherwise 1."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    words = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    # A chat that nobody reads should end. Any other command finishes its work.
    is_chat = words[:1] == ["chat"]
    with terminal.outliving("stderr"), nullcontext() if is_chat else terminal.outliving("stdout"):
        try:
            with terminal.withholding_outcome():
                _run(words)
        except CycloptsError as error:
            command = "".join(f"{name} " for name in error.command_chain or ())
            is_stray = command and isinstance(error, UnusedCliTokensError)
            usage = f"{app[command.strip()].usage}\n" if is_stray else ""
            return _fail(f"Error: {error}\n{usage}See `tunesmith {command}--help`.", 2)
        except TunesmithError as error:
            if isinstance(error, RewardError) and arguments is None:
                _exit_soon(2)
            return _fail(f"Error: {error}", 2)
        except KeyboardInterrupt as stop:
            return _fail(str(stop) or "Stopped.", 1)
        except BrokenPipeError:
            terminal.discard(sys.stdout)
            return 1
    return 0


def _run(words: list[str]) -> None:
    app.help_formatter = DefaultFormatter() if "--help-all" in words else CommonHelp()
    words = ["--help" if word == "--help-all" else word for word in words]
    words, aliases = take_aliases(app, words)
    declared, bound, _ = app.parse_args(words, exit_on_error=False, print_error=False)
    if declared.__module__ != commands.__name__:  # it prints the help or the version
        declared(*bound.args, **bound.kwargs)
        return
    bound.apply_defaults()
    command, arguments = words[0], dict(bound.arguments)
    as_json = arguments.pop("as_json", False)
    with terminal.showing():
        keywords = _keywords(command, arguments, aliases)
        function = _api(declared.__name__)
        if command == "generate":
            keywords = _for_generate(keywords, as_json)
    # Trackers, rewards and callbacks may print, and must not spoil the JSON.
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        result = function(**keywords)
    with terminal.showing():
        output.show(command, result, as_json)


def _keywords(command: str, arguments: dict[str, Any], aliases: dict[str, Any]) -> dict[str, Any]:
    """The arguments, and only those flags that were typed, which alone override a config file."""
    parsed = arguments.pop("options", None)
    flags = asdict(parsed) if parsed else {}
    typed = {name: value for name, value in flags.items() if value is not None} | aliases
    if command in TRAINING:  # what an alias stands for can depend on the config file
        if "data" in arguments:
            arguments["data"] = list(arguments["data"]) or None
    elif command in OPTIONS:
        typed = translate(typed, OPTIONS[command].fields())

    # MODEL and DATA may also have come as `--model`, `--dataset` and the like.
    places = arguments.keys() & {"model", "data"}
    named = {name: typed.pop(name) for name in [*places, *aliases_for(places)] if name in typed}
    for name, value in translate(named, places).items():
        if arguments[name] not in (None, value):
            raise ConfigError(f"{name.upper()} is given twice.", "Leave one out.")
        arguments[name] = value
    return typed | arguments


def _for_generate(keywords: dict[str, Any], as_json: bool) -> dict[str, Any]:
    """The keywords of `generate`, which streams its reply unless that is to be JSON."""
    from tunesmith.reports.conversation import show_text

    prompt, images = keywords["prompt"], keywords.pop("image") or ()
    if prompt is None and not images:
        raise ConfigError("generate needs a PROMPT.", "Put it after the model, in quotes.")
    if prompt and os.path.isfile(prompt):  # noqa: PTH113 (never raises)
        target, file = shell_word(keywords["target"]), shell_word(prompt)
        log.warning(
            "The prompt is a file's name, and is answered as text. To score the rows in that "
            f"file: tunesmith evaluate {target} --data {file}\n"
            f"To answer them: tunesmith predict {target} {file} -o answers.jsonl"
        )
    on_text = None if as_json else show_text
    return keywords | {"prompt": prompt or "", "images": images, "on_text": on_text}


def _api(name: str) -> Any:
    """A public function. It checks its arguments, and only then imports torch."""
    if "torch" not in sys.modules:
        gc.callbacks.append(_freeze_imports)
    return getattr(tunesmith, name)


def _freeze_imports(phase: str, _: dict[str, int]) -> None:
    """Keep the garbage collector off the million objects that importing torch makes.

    This stops once a model can be opened, since frozen weights might never be freed.
    """
    if hasattr(sys.modules.get("tunesmith.models.targets"), "find_target"):
        gc.callbacks.remove(_freeze_imports)
    elif phase == "start" and "torch" in sys.modules:
        gc.freeze()


def _exit_soon(status: int) -> None:
    """At exit, Python would wait for ever for a thread in which the user's code hangs."""
    timer = threading.Timer(_GRACE_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


def _fail(message: str, status: int) -> int:
    print(terminal.printable(message), file=sys.stderr)
    return status
