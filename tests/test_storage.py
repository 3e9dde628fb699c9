"""Replacing files that are open, which POSIX allows and Windows does not."""

import gc
import sys
import threading

import pytest

from tests import tiny
from tunesmith import storage
from tunesmith.errors import ConfigError, StorageError

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows refuses this")


def test_a_file_that_a_scanner_has_open_for_a_moment_is_replaced(tmp_path):
    (path := tmp_path / "config.yaml").write_text("old")
    (scanner := threading.Timer(0.2, path.open().close)).start()
    storage.write_text(path, "new")
    scanner.join()
    assert path.read_text() == "new"


def test_a_folder_that_only_our_garbage_holds_open_is_removed(tmp_path):
    (folder := tmp_path / "tokens").mkdir()
    gc.disable()
    try:
        cycle = [(folder / "ids.bin").open("wb")]
        cycle.append(cycle)
        del cycle
        storage.remove(folder)
    finally:
        gc.enable()
    assert not list(tmp_path.iterdir())


def test_a_run_is_overwritten_while_its_model_is_still_loaded(train):
    first = train(method="full")
    first.generate("Who?", max_new_tokens=2)
    assert len(tiny.metrics_of(train(method="full", max_steps=2, overwrite=True).path)) == 2


@on_windows
def test_a_file_that_another_program_keeps_open_is_named(train):
    metrics = train().path / "metrics.jsonl"
    with metrics.open(), pytest.raises(StorageError, match=r"metrics\.jsonl.*\n.*close the prog"):
        train(overwrite=True)
    assert train(overwrite=True, max_steps=2).summary.steps == 2


@on_windows
def test_several_devices_are_refused_on_windows(train, tmp_path):
    with pytest.raises(ConfigError, match="Use --devices 1"):
        train(devices=2)
    assert not (tmp_path / "run").exists()
    assert train(devices=1).summary.steps == 4
