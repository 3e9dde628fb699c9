"""Whether a config file or a run folder may run code, or send data away, on this user's behalf.

A folder can claim anything about itself. So the proof that this user made a run is kept outside
it, in the user's cache: an empty file for each such setting, named by a hash of the setting, of the
run's random id and of what the run reads.
"""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunesmith import remote, storage
from tunesmith.config import Settings
from tunesmith.config.evaluation import names_a_file
from tunesmith.errors import ConfigError
from tunesmith.runs.layout import LESSONS, LOCK, MARKER, OURS

# For each setting: which of its values need trust, and what those do.
_EFFECTS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "metric": (names_a_file, "runs that file"),
    "reward": (names_a_file, "runs that file"),
    "custom_objective": (names_a_file, "runs that file"),
    "callbacks": (bool, "runs that file"),
    "task_folder": (bool, "runs any code that its tasks name"),
    "run_code": (bool, "runs code that the model writes"),
    "teacher": (remote.is_url, "is sent your data and your API key"),
    "report_to": (bool, "is sent the settings and the metrics"),
    "ray": (lambda address: address not in ("none", "local"), "is sent your data"),
    "output": (remote.is_url, "is sent the run, with your data"),
    "fetch_images": (bool, "requests every URL that the rows name"),
    "keep_secrets": (bool, "trains on keys and passwords"),
    "data_root": (bool, "lets the rows read any file in that folder"),
}
ALL = tuple(_EFFECTS)
READING = ("fetch_images", "keep_secrets", "data_root")  # all that act while data is only read
_INPUTS = ("model", "initial_adapter", "data", "eval_data", "tasks")


def check_config(
    file: Path, values: Mapping[str, Any], overridden: Collection[str], names: Collection[str] = ALL
) -> None:
    """Raise if one of `names` in a config file needs trust, unless this user's own run set it."""
    untrusted = [
        f"\n  {name}: {_shown(value)} {_EFFECTS[name][1]}"
        for name, value in _needing_trust(values)
        if name in names
        and name not in overridden
        and not _is_own(_proof(file.parent, values, name, value))
    ]
    if untrusted:
        raise ConfigError(
            f"{file} asks for things that you have not named here:{''.join(untrusted)}",
            "If you trust that file, add --trust-config.",
        )


def check_links(run: Path) -> None:
    """Raise if resuming a run that is not this user's would write through a link that leaves it."""
    if _is_own(_proof(run, {}, run.resolve())):
        return
    for name in (*OURS, LESSONS, LOCK):
        for path in (run / name, *(run / name).rglob("*")):
            if path.is_symlink() and not path.resolve().is_relative_to(run.resolve()):
                raise ConfigError(
                    f"{path} is a link to {path.resolve()}, which the run may write over.",
                    "If you trust that folder, add --trust-config.",
                )


def record_own(run: Path, settings: Settings) -> None:
    """Note that this user has started a run with these settings."""
    _record(_proof(run, {}, run.resolve()))
    record_named(run, settings, ALL)


def record_named(run: Path, settings: Settings, names: Collection[str]) -> None:
    """Note that this user has given a run these of its settings."""
    values = settings.flat()
    for name, value in _needing_trust(values):
        if name in names:
            _record(_proof(run, values, name, value))


def _needing_trust(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    found = []
    for name, (needs_trust, _) in _EFFECTS.items():
        given = values.get(name)
        each = given if isinstance(given, list) else [given]
        found += [(name, value) for value in each if value and needs_trust(value)]
    return found


def _shown(value: object) -> str:
    return repr(remote.shown(value)) if isinstance(value, str) else "true"


def _proof(run: Path, values: Mapping[str, Any], *setting: object) -> Path | None:
    """The file that stands for one setting of a run. A folder with no run's id has none."""
    with suppress(OSError):
        if not (run / MARKER).is_symlink() and (run_id := (run / MARKER).read_bytes()):
            inputs = [values.get(name) or None for name in _INPUTS]
            return storage.private_cache("own-runs") / storage.digest(run_id, inputs, setting)
    return None


def _record(proof: Path | None) -> None:
    if proof:
        with suppress(OSError):  # without it, the user is only asked for --trust-config
            proof.touch()


def _is_own(proof: Path | None) -> bool:
    """Whether this user wrote the proof. Others may be able to write to a shared cache."""
    if proof:
        with suppress(OSError):  # there is no proof
            owner = proof.stat().st_uid
            return not hasattr(os, "getuid") or owner == os.getuid()  # Windows has no user ids
    return False
