import shutil
import signal
from contextlib import contextmanager

import pytest
import torch

import tunesmith
from tests import tiny
from tunesmith import storage
from tunesmith.errors import DataError, RunError, StorageError
from tunesmith.runs.folder import RunFolder


@contextmanager
def files_limited_to(size):
    """The system refuses longer writes, as a full disk does."""
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
    before, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["notes.txt", "config.yaml"])
def test_a_folder_that_is_not_ours_is_never_touched(train, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("mine")
    with pytest.raises(RunError, match="is not a tunesmith run"):
        train(overwrite=True)
    with pytest.raises(RunError, match="no run has started"):
        tunesmith.resume(tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").iterdir()] == [name]


def test_a_result_is_replaced_only_when_asked_and_only_by_a_run_that_starts(train):
    first = train()
    weights = tiny.weights_of(first.path)
    (first.path / "notes.txt").write_text("mine")
    with pytest.raises(RunError, match="--overwrite"):
        train()
    with pytest.raises(DataError):
        train(rows=[{"frage": "?"}], overwrite=True)
    torch.testing.assert_close(tiny.weights_of(first.path), weights)

    train(method="full", max_steps=2, overwrite=True)
    assert not (first.path / "adapter").exists()
    assert len(tiny.metrics_of(first.path)) == 2
    assert (first.path / "notes.txt").read_text() == "mine"


def test_a_run_does_not_replace_its_own_base_model(train):
    first = train(method="full")
    with pytest.raises(RunError, match="would replace it"):
        train(model=first.path, overwrite=True)
    assert train("next", model=first.path).summary.eval_loss_before == pytest.approx(
        first.summary.eval_loss_after
    )


def test_two_processes_cannot_write_one_run(train):
    run = train()
    (run.path / "summary.json").unlink()
    with RunFolder(run.path).locked():
        for attempt in (lambda: train(overwrite=True), lambda: tunesmith.resume(run.path)):
            with pytest.raises(RunError, match="another tunesmith process"):
                attempt()


def test_a_disk_that_fills_in_mid_run_loses_nothing(train, tmp_path):
    options = {"method": "full", "checkpoint_every": 2}
    whole = train("whole", **options)
    with (
        files_limited_to(200_000),
        pytest.raises(StorageError, match=r"full.*\n.*tunesmith resume"),
    ):
        train(**options)
    assert not list((tmp_path / "run" / "checkpoints").iterdir())
    tiny.assert_same_run(whole.path, tunesmith.resume(tmp_path / "run").path)


def test_a_full_disk_leaves_no_export(train, tmp_path):
    run = train()
    with files_limited_to(50_000), pytest.raises(StorageError, match="the disk is full"):
        run.export(tmp_path / "exports" / "model")
    assert not list((tmp_path / "exports").iterdir())


def test_too_little_space_is_noticed_first(tmp_path):
    with pytest.raises(StorageError, match=r"needs 1048576\.00 GiB"):
        storage.require_space(tmp_path / "not" / "yet", 2**50, "The run", "")


def test_the_working_folder_is_filled_in_place(train, tmp_path, monkeypatch):
    run, here = train(), tmp_path / "here"
    here.mkdir()
    monkeypatch.chdir(here)
    inode = here.stat().st_ino
    run.export(".")
    assert (here.stat().st_ino, (here / "config.json").exists()) == (inode, True)


def test_overwriting_never_destroys_what_the_new_run_needs(train, llama, data, tmp_path):
    run = train(method="full", max_steps=1).path
    child = train("child", run, max_steps=1).path
    tiny.link(tmp_path / "alias", run)
    rows = shutil.copy(data, run / "model")
    for name in ("own.py", "own.jinja"):
        (run / "model" / name).touch()
    (run / "lessons").mkdir()
    answers = shutil.copy(data, run / "lessons/answers-1.jsonl")
    needs = [
        {"rows": answers, "teacher": llama, "teacher_writes": True},
        {"teacher": run},
        {"teacher": tmp_path / "alias"},
        {"teacher": run / "checkpoints/step-1"},
        {"teacher": child},
        {"model": child},
        {"model": run, "from_scratch": True},
        {"tokenizer": run, "from_scratch": True},
        {"rows": run / "tokens/train"},
        {"eval_data": f"named={rows}"},
        {"questions": rows},
        {"tasks": f"winogrande={rows}"},
        {"chat_template": f"{run}/model/own.jinja"},
        {"task_folder": run / "model"},
        *({name: f"{run}/model/own.py:f"} for name in ("reward", "metric", "callbacks")),
    ]
    before = storage.files_under(run)
    for options in needs:
        with pytest.raises(RunError, match="would replace it"):
            train(overwrite=True, **options)
    with pytest.raises(RunError, match="would replace it"):
        tunesmith.teach(llama, data, teacher=run, output=run, overwrite=True)
    assert storage.files_under(run) == before
    assert train("other", teacher=run, max_steps=1).summary.objective == "distill"
