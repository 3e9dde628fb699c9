import errno
import multiprocessing
import os
import random
import re
import shutil
import signal
import time

import pytest

import tunesmith
from tests import tiny
from tests.tiny import STOPPABLE
from tunesmith.backends import HOST
from tunesmith.config import MemoryOptions
from tunesmith.errors import DataError, ModelError, RunError, StorageError
from tunesmith.training.optimizer import Optimizer


@pytest.mark.parametrize(("step", "number"), [(7, signal.SIGINT), (10, signal.SIGTERM)])
@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.1},
        {"method": "full"},
        {"precision": "fp16"},
        {"stream_layers": 2, "offload_activations": True, "offload_optimizer": True},
        {"method": "full", "optimizer": "adamw8bit"},
        {"quantize": "nf4"},
        {"precision": "bf16", "method": "full"},
    ],
    ids=str,
)
def test_a_stopped_run_resumes_bit_for_bit(train, stopped, options, step, number):
    """An epoch has five steps, so one stop is in mid-epoch and one at an epoch's end."""
    handler = signal.getsignal(signal.SIGINT)
    whole, folder = train(**STOPPABLE | options), stopped(step, number, **options)
    assert (folder / "checkpoints" / f"step-{step}").is_dir()
    resumed = tunesmith.resume(folder)
    tiny.assert_same_run(whole.path, folder)
    for figure in ("steps", "tokens", "eval_loss_before", "eval_loss_after"):
        assert getattr(resumed.summary, figure) == getattr(whole.summary, figure)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_full_training_resumes_where_files_name_weights_otherwise(train, stopped, tmp_path, family):
    options = {"method": "full", "model": tiny.save_model(tmp_path / family, family)}
    tiny.assert_same_run(
        train(**STOPPABLE | options).path, tunesmith.resume(stopped(3, **options)).path
    )


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP")
def test_a_closed_terminal_saves_the_run_unless_it_is_under_nohup(train, stopped):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        folder = stopped(7, signal.SIGHUP)
        assert (folder / "checkpoints" / "step-7").is_dir()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
            stopped(7, signal.SIGHUP, overwrite=True)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert len(tiny.metrics_of(folder)) == 20


def test_kill_9_at_any_moment_changes_nothing(llama, data, tmp_path):
    options = {"max_steps": 60, "checkpoint_every": 2, "dropout": 0.1, "device": "cpu"}
    options["eval_fraction"] = 0.1
    whole = tunesmith.train(llama, data, output=tmp_path / "whole", **options)
    folder, rng = tmp_path / "killed", random.Random(0)
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(
        [
            "tunesmith.api.train",
            "tunesmith.api.resume",
            "tunesmith.api.export",
            "transformers.models.llama.modeling_llama",
        ]
    )

    def steps_done():
        path = folder / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    work = {
        "target": tunesmith.train,
        "args": (llama, data),
        "kwargs": options | {"output": folder},
    }
    for step in range(0, 50, 7 if can_fork else 21):
        (process := context.Process(**work)).start()
        while process.is_alive() and not (
            (folder / "config.yaml").exists() and steps_done() >= step
        ):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.02))
        process.kill(), process.join()
        assert process.exitcode in (-signal.SIGKILL if can_fork else -signal.SIGTERM, 0)
        work = {"target": tunesmith.resume, "args": (folder,)}
    tunesmith.resume(folder)
    tiny.assert_same_run(whole.path, folder)
    assert not list(folder.rglob(".partial-*"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / "optimizer.safetensors", 100),
        lambda folder: (folder / "adapter" / "adapter_model.safetensors").unlink(),
        lambda folder: (folder / "checkpoint.json").write_text("{"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, stopped, told, damage):
    folder = stopped(7, checkpoint_every=3)
    damage(folder / "checkpoints" / "step-7")
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 8, "lo')
    tunesmith.resume(folder)
    assert "step-7 is damaged" in told.text
    assert "Resuming after step 6" in told.text
    tiny.assert_same_run(train(**STOPPABLE).path, folder)


def test_changed_data_is_named(train, stopped, data):
    whole, folder = train(**STOPPABLE), stopped(7)
    data.write_text(data.read_text().replace("river", "rover"))
    with pytest.raises(DataError, match=re.escape(f"{data} has changed")):
        tunesmith.resume(folder)
    tiny.assert_same_run(whole.path, tunesmith.resume(folder, keep_data=True).path)


def test_a_changed_model_is_named(stopped, tmp_path):
    model = tiny.save_model(tmp_path / "model", initializer_range=0.07)  # it has no twin nearby
    folder = stopped(3, model=model)
    tiny.save_model(model, initializer_range=0.1)
    with pytest.raises(ModelError, match=re.escape(f"{model} has changed")):
        tunesmith.resume(folder)


def test_a_moved_run_of_records_resumes_without_the_cache(train, stopped, tmp_path, monkeypatch):
    rows = tiny.questions(22)
    whole = train(rows=rows, **STOPPABLE)
    moved = shutil.move(stopped(7, rows=rows), tmp_path / "elsewhere")
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "empty"))
    tiny.assert_same_run(whole.path, tunesmith.resume(moved).path)


def test_a_finished_run_is_left_alone(train):
    run = train()
    written = (run.path / "adapter").stat().st_mtime_ns
    assert tunesmith.resume(run.path).summary == run.summary
    assert (run.path / "adapter").stat().st_mtime_ns == written


def test_an_unfinished_run_is_protected_and_usable(train, stopped, told, data):
    folder = stopped(7)
    with pytest.raises(RunError, match="tunesmith resume"):
        train("stopped")
    checkpoint = folder / "checkpoints" / "step-7"
    assert tunesmith.evaluate(folder, data) == tunesmith.evaluate(checkpoint, data)
    assert "has not finished; using its checkpoint step-7" in told.text
    for start in ({"model": folder}, {"teacher": folder}):
        with pytest.raises(RunError, match=f"has no result.*\n.*{re.escape(str(checkpoint))}"):
            train("next", **start)
    for make in (
        lambda: tunesmith.export(folder, folder.with_name("export")),
        lambda: tunesmith.predict(folder, data, folder.with_name("out.jsonl")),
        lambda: tunesmith.serve(folder, block=False, port=0),
    ):
        with pytest.raises(RunError, match="has no result"):
            make()
    assert train("next", model=checkpoint, max_steps=1).summary.steps == 1


def test_resume_with_less_memory_plans_again(train, stopped, monkeypatch):
    folder, tight = stopped(7), MemoryOptions(40, recompute_layers=2, stream_layers=2)
    whole = train(**STOPPABLE)
    monkeypatch.setattr("tunesmith.memory.search.choose", lambda job, pins: pins or tight)
    tiny.assert_close_runs(whole.path, tunesmith.resume(folder, memory="20GiB").path)
    assert "stream_layers: 2" in (folder / "config.yaml").read_text()


def test_a_run_killed_before_it_began_resumes_too(train, tmp_path, monkeypatch):
    def copy_as_a_kill_would_leave_it(*_):
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tunesmith.setup.resolve.open_start", copy_as_a_kill_would_leave_it)
        with pytest.raises(KeyboardInterrupt):
            train(seed=3)
    assert not (tmp_path / "run").exists()
    tiny.assert_same_run(train(seed=3).path, tunesmith.resume(tmp_path / "killed").path)


def test_resume_packs_as_before_when_a_sequence_outgrows_the_usual_pack(
    train, stopped, monkeypatch
):
    monkeypatch.setattr(HOST, "pack_tokens", (50, 50))
    options = {"rows": [*tiny.questions(21), {"text": "sea " * 120}], "pack_tokens": None}
    whole = train(**STOPPABLE | options)
    tiny.assert_same_run(whole.path, tunesmith.resume(stopped(3, **options)).path)


def test_the_only_checkpoint_outlives_a_save_that_fails(train, monkeypatch, tmp_path, told):
    options, save = {"checkpoint_every": 2, "keep_checkpoints": 1}, Optimizer.save

    def failing(self, folder):
        if (tmp_path / "run/metrics.jsonl").read_text().count("\n") > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(self, folder)

    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "save", failing)
        with pytest.raises(StorageError):
            train(**options)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-2"]
    tiny.assert_same_run(train("whole", **options).path, tunesmith.resume(tmp_path / "run").path)
    assert "Resuming after step 2" in told.text
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-4"]
