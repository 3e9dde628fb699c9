"""Whatever quotes the data is no more open than the data."""

import os
import shutil
import subprocess

import pytest

import tunesmith
from tests import tiny
from tunesmith import storage
from tunesmith.runs.metrics import Metrics

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(*places):
    paths = [path for place in places for path in (place, *place.rglob("*"))]
    return [path for path in paths if path.stat().st_mode & 0o077]


def test_private_data_stays_private_everywhere(train, llama, data, tmp_path, monkeypatch):
    def add(metrics, row, add=Metrics.add):
        assert (tmp_path / "run").stat().st_mode & 0o077 == 0
        add(metrics, row)

    monkeypatch.setattr(Metrics, "add", add)
    tiny.write_rows(data, [{"question": "What is the code?", "answer": "4711"}]).chmod(0o600)
    cached = {*(cache := storage.cache_folder() / "tokens").glob("*")}
    tunesmith.inspect(llama, data, html=tmp_path / "data.html")
    stores = [path for path in {*cache.iterdir()} - cached if path.is_dir()]
    assert stores
    assert cache.stat().st_mode & 0o077 == 0
    assert not open_to_others(tmp_path / "data.html", *stores)
    prepared = tunesmith.prepare(llama, data, tmp_path / "prepared")
    run = train(rows=prepared, max_steps=1)
    assert not open_to_others(prepared, run.path)
    assert not open_to_others(tunesmith.resume(run.path, max_steps=2).path)
    assert open_to_others(run.export(tmp_path / "export", check=False) / "config.json")


def test_open_data_gives_an_open_run_that_git_ignores(train, tmp_path):
    run = train(max_steps=1)
    assert run.path.stat().st_mode & 0o777 == 0o755
    assert (run.path / "report.html").stat().st_mode & 0o777 == 0o644
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    listed = subprocess.check_output(["git", "-C", tmp_path, "status", "--porcelain"], text=True)
    assert listed == "?? data.jsonl\n"


@pytest.mark.parametrize(
    ("file", "folder", "beside", "elsewhere"),
    [
        (0o644, 0o755, 0o777, 0o777),
        (0o640, 0o755, 0o770, 0o770),
        (0o400, 0o755, 0o700, 0o700),
        (0o644, 0o750, 0o777, 0o770),
        (0o644, 0o700, 0o777, 0o700),
    ],
)
def test_a_folder_that_hides_the_data_counts_unless_it_hides_the_copy_too(
    tmp_path, file, folder, beside, elsewhere
):
    (home := tmp_path / "home").mkdir(folder)
    (data := tiny.write_rows(home / "data.jsonl", [])).chmod(file)
    assert storage.permissions_of([data], home / "runs/first") == beside
    assert storage.permissions_of([data, "s3://bucket/more"], tmp_path / "first") == elsewhere
