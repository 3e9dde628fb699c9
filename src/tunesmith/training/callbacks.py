"""The user's callbacks, which see each record of a run and may end it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tunesmith.backends.world import World
from tunesmith.errors import ConfigError
from tunesmith.evaluation import user_code
from tunesmith.setup.run_spec import RunSpec

Callback = Callable[[dict[str, Any]], object]

_SIGNATURE = "Write it as `def watch(record: dict)`, and return True to end the run."


class CallbackError(Exception):
    """A callback has raised. Its own error is the `__cause__`."""


def functions_of(spec: RunSpec) -> list[Callback]:
    """A run's callbacks. Their files are run, and one that cannot take a record is refused."""
    named = spec.settings.run.callbacks or ()
    found = [user_code.from_file(name, "--callbacks", _SIGNATURE) for name in named]
    found += spec.callables.callbacks
    for function in found:
        try:
            inspect.signature(function).bind({})
        except TypeError:
            name = getattr(function, "__name__", type(function).__name__)
            raise ConfigError(f"The callback {name} cannot take a record.", _SIGNATURE) from None
        except ValueError:  # a built-in, such as `print`, with no signature to check
            pass
    return found


class Callbacks:
    """Calls a run's callbacks on the main worker. Every worker learns whether they end the run."""

    def __init__(self, spec: RunSpec, world: World) -> None:
        self._world = world
        self._are_any = bool(spec.callables.callbacks or spec.settings.run.callbacks)
        self._functions = functions_of(spec) if world.is_main else []
        self.have_stopped = False

    def tell(self, record: Mapping[str, Any]) -> None:
        """Give each callback a copy of the record. Only True stops the run, not any true value."""
        if self._are_any:
            try:
                results = [function(dict(record)) for function in self._functions]
            except (Exception, SystemExit) as error:
                raise CallbackError(f"A callback has failed at step {record['step']}.") from error
            stops = any(isinstance(one, bool | np.bool_) and one for one in results)
            self.have_stopped = self._world.any(stops)
