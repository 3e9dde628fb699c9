"""Running the user's own Python: loading a function from its file, and calling it within a time."""

import asyncio
import importlib.util
import inspect
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tunesmith import storage
from tunesmith.errors import ConfigError, gist


class Overdue(BaseException):
    """A call has used up its time. The user's `except Exception` does not catch this."""


def file_of(named: str, flag: str) -> Path:
    """The file that `FILE.py:NAME` names, which must exist."""
    file = named.rpartition(":")[0]
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise ConfigError(
            f"{file}: there is no such file.",
            f"Check the path in {flag}. In a config file too, it counts from the working folder.",
        )
    return path


def from_file(named: str, flag: str, signature: str) -> Callable[..., Any]:
    """The function or class that `FILE.py:NAME` names. `flag` and `signature` are for remedies."""
    (file, _, name), path = named.rpartition(":"), file_of(named, flag)
    try:
        module = _module(path, path.read_bytes())
    except (Exception, SystemExit) as error:
        cause = "it calls sys.exit()" if isinstance(error, SystemExit) else gist(error)
        raise ConfigError(f"{file} cannot be run: {cause}.", "Correct that file.") from error
    if not callable(function := getattr(module, name, None)):
        raise ConfigError(f"{file} does not define {name!r}.", signature)
    return function  # type: ignore[no-any-return]


def call(function: Callable[[], Any], seconds: float) -> Any:
    """What `function` returns, awaited if need be. Raises Overdue if that takes too long."""
    deadline = time.monotonic() + seconds
    if threading.current_thread() is threading.main_thread() and sys.platform != "win32":
        result = _call_here(function, seconds)
    else:
        result = _result(_call_in_a_thread(function), seconds)
    if not inspect.isawaitable(result):
        return result
    running = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
    return _result(running, deadline - time.monotonic())


@cache
def _module(path: Path, source: bytes) -> ModuleType:
    """Run a file, once for each version of it, as a module that a process pool can find by name."""
    # As for a script, the modules beside it can be imported. They come last, and so hide nothing.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    name = path.stem
    found = name not in sys.modules and "." not in name and importlib.util.find_spec(name)
    if not (found and found.origin == str(path)):  # the name is another module's
        name = f"module_{storage.digest(str(path), source.hex())[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _call_here(function: Callable[[], Any], seconds: float) -> Any:
    """Call a function on the main thread, where it may set alarms, as math-verify does."""
    is_done, is_late = threading.Event(), threading.Event()

    def watch(caller: int) -> None:
        # Again each second, since the function may go on to hang while it cleans up.
        while not is_done.wait(1 if is_late.is_set() else seconds):
            is_late.set()
            signal.pthread_kill(caller, signal.SIGURG)  # which programs ignore by default

    def interrupt(number: int, frame: object) -> None:
        if is_late.is_set() and not is_done.is_set():
            raise Overdue

    previous = signal.signal(signal.SIGURG, interrupt)
    threading.Thread(target=watch, args=[threading.get_ident()], daemon=True).start()
    try:
        result = function()
    finally:
        is_done.set()
        signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
    if is_late.is_set():  # a bare `except` has swallowed it
        raise Overdue
    return result


def _call_in_a_thread(function: Callable[[], Any]) -> futures.Future[Any]:
    """Call a function in a daemon thread. An executor's would keep the process from ending."""
    future = futures.Future[Any]()

    def run() -> None:
        with suppress(futures.InvalidStateError):  # the call was given up on
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _result(future: futures.Future[Any], seconds: float) -> Any:
    if not futures.wait([future], seconds).done and future.cancel():
        raise Overdue
    return future.result()


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a semaphore or a client is bound to the first that uses it."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # it stops the loop, and then reaches the caller too
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
