"""The command line: parse, call the API, print. Nothing here imports torch."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from cyclopts import CycloptsError
from cyclopts.help import DefaultFormatter

from tunesmith.cli.aliases import take_aliases
from tunesmith.cli.commands import app
from tunesmith.cli.flags import OPTIONS, TRAINING, CommonHelp
from tunesmith.config.translating import translate
from tunesmith.errors import RewardError, TunesmithError
from tunesmith.reports import terminal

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
            return _fail(f"Error: {error}\nSee `tunesmith {command}--help`.", 2)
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
    command, bound, _ = app.parse_args(words, exit_on_error=False, print_error=False)
    if "options" in bound.signature.parameters:
        bound.arguments["options"] = _keywords(words[0], bound.arguments.get("options"), aliases)
    command(*bound.args, **bound.kwargs)


def _keywords(command: str, parsed: Any, aliases: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that were typed, so that the rest do not override a config file."""
    values = asdict(parsed) if parsed else {}
    typed = {name: value for name, value in values.items() if value is not None} | aliases
    if command in TRAINING:  # what an alias stands for can depend on the config file
        return typed
    with terminal.showing():
        return translate(typed, OPTIONS[command].fields())


def _exit_soon(status: int) -> None:
    """At exit, Python would wait for ever for a thread in which the user's code hangs."""
    timer = threading.Timer(_GRACE_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


def _fail(message: str, status: int) -> int:
    print(terminal.printable(message), file=sys.stderr)
    return status
