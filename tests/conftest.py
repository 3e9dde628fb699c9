import gc
import logging
import os
import signal
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false")
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", WANDB_MODE="offline"
)
# trackio reads this once, when it is imported, and TRL imports it.
os.environ["TRACKIO_DIR"] = (TRACKIO_FOLDER := tempfile.TemporaryDirectory()).name

import pytest
import torch
import transformers
from hypothesis import settings

from tests import tiny
from tunesmith.backends.cpu.matmul import objection
from tunesmith.backends.cuda.recurrence import hide_without_gpu
from tunesmith.errors import ConfigError, Interrupted
from tunesmith.ops.quantized import bitsandbytes
from tunesmith.runs.metrics import Metrics

with suppress(ConfigError):  # XLA's environment has neither
    bitsandbytes()  # before PEFT imports it, which would fetch a kernel from the Hub

if not os.environ.get("TRITON_INTERPRET"):  # as under --simulate, whose card comes later
    hide_without_gpu()

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
transformers.utils.logging.disable_progress_bar()


def refuse_to_move_open_files(event, arguments):
    """Windows will not rename a folder while a file in it is open. Wine lacks that one rule."""
    if event == "os.rename" and (folder := Path(os.fsdecode(arguments[0]))).is_dir():
        for file in filter(Path.is_file, list(folder.rglob("*"))):
            file.rename(file.with_name(f"{file.name}~")).rename(file)


if sys.platform == "win32" and "WINEPREFIX" in os.environ:
    sys.addaudithook(refuse_to_move_open_files)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TUNESMITH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Each run collects garbage twice, which takes most of a second if it walks all of torch."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def told(caplog):
    """What tunesmith has told the user so far."""
    logger = logging.getLogger("tunesmith")
    caplog.set_level(logging.INFO, "tunesmith")
    logger.addHandler(quiet := logging.NullHandler())
    yield caplog
    logger.removeHandler(quiet)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def data(tmp_path):
    return tiny.write_rows(tmp_path / "data.jsonl", tiny.questions(22))


@pytest.fixture
def train(llama, data, tmp_path, monkeypatch):
    """Trains the tiny Llama briefly into `tmp_path / name`.

    It takes the bare loss, with no anchors, and holds out a tenth of even these few rows.
    """
    import tunesmith

    monkeypatch.setattr("tunesmith.setup.defaults.FEWEST_HELD_OUT", 0)

    def run(name="run", model=llama, rows=data, **options):
        usual = {"batch_size": 4, "learning_rate": 0.01, "rank": 4, "device": "cpu", "samples": 0}
        usual["preserve"] = 0
        length = {} if "epochs" in options else {"max_steps": 4}
        return tunesmith.train(model, rows, output=tmp_path / name, **usual | length | options)

    return run


@pytest.fixture
def stopped(train, monkeypatch, tmp_path):
    """A run that got a signal just after `step`."""

    def run(step, number=signal.SIGINT, **options):
        add = Metrics.add

        def add_then_signal(self, row):
            add(self, row)
            if row["step"] == step:
                signal.raise_signal(number)

        with monkeypatch.context() as patch:
            patch.setattr(Metrics, "add", add_then_signal)
            with pytest.raises(
                Interrupted, match=rf"after step {step} of \d+.\n.*tunesmith resume"
            ):
                train("stopped", **tiny.STOPPABLE | options)
        return tmp_path / "stopped"

    return run


@pytest.fixture
def shared():
    if not tiny.SHARED.is_dir():
        pytest.skip("the shared data folder is not beside this checkout")
    return tiny.SHARED


@pytest.fixture(scope="session")
def cpu_kernels(private_cache):
    """Skips where they cannot be had. A compiler that fails on them is a failure."""
    reason = objection()
    if reason and any(cause in reason for cause in ("torch 2.10", "neither")):
        pytest.skip(f"no CPU kernels: {reason}")
    assert not reason


@pytest.fixture(scope="session")
def on_threads():
    @contextmanager
    def using(count):
        usual = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(usual)

    return using
