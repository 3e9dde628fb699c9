import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

import tunesmith
from tests import tiny
from tunesmith import storage
from tunesmith.errors import RunError
from tunesmith.runs import checkpoints
from tunesmith.runs.folder import RunFolder

WEIGHTS = "adapter/adapter_model.safetensors"
RELEASED = Path(__file__).parents[1] / "formats/1/stopped/checkpoints/step-3"


@pytest.fixture(scope="module")
def whole(llama, tmp_path_factory):
    options = {"max_steps": 4, "checkpoint_every": 2, "batch_size": 4, "rank": 4, "samples": 0}
    output = tmp_path_factory.mktemp("whole")
    return tunesmith.train(llama, tiny.questions(22), output=output, device="cpu", **options).path


@pytest.fixture
def unfinished(whole, tmp_path):
    """A run with the checkpoints step-2 and step-4, and no result."""
    folder = shutil.copytree(whole, tmp_path / "my run")
    shutil.rmtree(folder / "adapter")
    (folder / "summary.json").unlink()
    return folder


def corrupt(path, change):
    """Change a file's bytes, but neither its size nor its time of modification."""
    before = path.stat()
    path.write_bytes(change(path.read_bytes()))
    assert path.stat().st_size == before.st_size
    if os.name != "nt":  # Python gets no other time of change from Windows
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def zero_tail(content):
    return content[:-64] + bytes(64)


def zero_all(content):
    return bytes(len(content))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (WEIGHTS, zero_tail),
        ("optimizer.safetensors", zero_all),
        ("checkpoint.json", zero_all),
        ("checkpoint.json", lambda text: text.replace(b'"step": 4', b'"step": 3')),
        ("checkpoint.json", lambda text: text.replace(b'"digest"', b'"digesu"')),
    ],
)
def test_damage_that_keeps_the_size_gives_way_to_the_older_checkpoint(
    whole, unfinished, told, name, change
):
    assert checkpoints.newest(unfinished / "checkpoints").name == "step-4"
    corrupt(unfinished / "checkpoints/step-4" / name, change)
    tunesmith.resume(unfinished)
    assert f"step-4 is damaged ({name}" in told.text
    assert "Resuming after step 2" in told.text
    tiny.assert_same_run(whole, unfinished)


def test_with_no_whole_checkpoint_the_run_says_so_and_starts_again(whole, unfinished, told):
    for folder in checkpoints.listed(unfinished / "checkpoints"):
        corrupt(folder / WEIGHTS, zero_tail)
    tunesmith.resume(unfinished)
    assert "no whole checkpoint" in told.text
    assert "going back" not in told.text
    tiny.assert_same_run(whole, unfinished)


def test_a_checkpoint_without_checksums_is_whole_until_it_is_zeroed(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "step-3")
    assert "checksums" not in json.loads((folder / "checkpoint.json").read_text())
    assert checkpoints.newest(tmp_path) == folder
    corrupt(folder / WEIGHTS, zero_all)
    assert checkpoints.newest(tmp_path) is None


@pytest.mark.parametrize("inside", ["", "adapter"])
def test_damaged_weights_are_refused_as_a_target_for_an_older_checkpoint(unfinished, inside):
    folder = unfinished / "checkpoints/step-4"
    (folder / "optimizer.safetensors").unlink()
    tunesmith.load(folder / inside)
    corrupt(folder / WEIGHTS, zero_tail)
    with pytest.raises(RunError, match="does not match its checksum") as refusal:
        tunesmith.load(folder / inside)
    older = Path(shlex.split(refusal.value.remedy.partition(": ")[2])[0])
    assert older.name == "step-2"
    tunesmith.load(older)


def test_an_upload_reads_no_checksum_and_a_resume_reads_each_once(
    unfinished, tmp_path, monkeypatch
):
    run, read, checksum = RunFolder((tmp_path / "remote").as_uri()), [], storage.checksum
    shutil.copytree(unfinished, run.path)
    monkeypatch.setattr(storage, "checksum", lambda path: read.append(path) or checksum(path))
    run.send_and_wait()
    assert (tmp_path / "remote/checkpoints/step-4/checkpoint.json").exists()
    assert not read
    assert checkpoints.newest(run.fetch().fetch().checkpoints).name == "step-4"
    assert read.count(run.checkpoints / "step-4" / WEIGHTS) == 1
