"""The terminal loop of `tunesmith chat`."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tunesmith.errors import DataError
from tunesmith.inference.prompts import OnText, Reply
from tunesmith.reports.terminal import printable

log = logging.getLogger(__name__)

Turns = list[dict[str, Any]]


def show_text(text: str) -> None:
    """Print streamed text at once, with control characters made harmless on a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def warn_if_cut(reply: Reply) -> None:
    """Warn if a reply ended at its token limit rather than at a stop token."""
    if not reply.stopped:
        log.warning("The reply reached its limit before the model stopped; see --max-new-tokens.")


def converse(answer: Callable[[Turns, OnText], Reply]) -> Turns:
    """Answer each line of standard input until it ends, and return the conversation."""
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
        log.info(
            "/clear starts again, /image FILE shows an image with your next line, /exit or Ctrl-D "
            "leaves, and Ctrl-C stops a reply."
        )
    turns: Turns = []
    images: list[str] = []
    while (line := _read("> " if interactive else "")) not in ("/exit", "/quit"):
        if line == "/clear":
            turns, images = [], []
        elif line.startswith("/image "):
            images.append(line.removeprefix("/image ").strip().strip("'\""))
        elif line:
            shown = {"images": images} if images else {}
            asked, images = [*turns, {"role": "user", "content": line, **shown}], []
            try:
                reply = answer(asked, show_text)
            except KeyboardInterrupt:
                if not interactive:
                    raise
                print()
            except DataError as error:
                if not interactive:
                    raise
                log.warning(str(error))
            else:
                print("\n" if interactive else "")
                warn_if_cut(reply)
                turns = [*asked, _as_turn(reply)]
    return turns


def _as_turn(reply: Reply) -> dict[str, Any]:
    """No tool is run here, so a call stays in the content, where it needs no reply."""
    reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    return {"role": "assistant", "content": reply.said, **reasoning}


def _read(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        if prompt:
            print()
        return "/exit"
