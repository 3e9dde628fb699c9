"""Data, runs and exports at URLs: s3fs against moto, gcsfs against an emulator, and the Hub."""

import json
import os
import shutil
import subprocess
import sys
import time

import fsspec
import huggingface_hub
import pytest
import torch

import tunesmith
from tests import clouds, tiny
from tunesmith import remote, storage
from tunesmith.errors import DataError, ExportError, RunError, StorageError
from tunesmith.runs import checkpoints
from tunesmith.runs.folder import RunFolder

OPTIONS = {"batch_size": 4, "learning_rate": 0.01, "rank": 4, "device": "cpu", "samples": 0}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with (
        clouds.s3() as s3,
        clouds.gcs(tmp_path_factory.mktemp("gcs")) as gcs,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in (clouds.QUIET | s3 | gcs).items():
            patch.setenv(name, value)
        fsspec.config.set_conf_env(fsspec.config.conf)
        yield


@pytest.fixture
def s3(servers, request):
    """The file system, and a URL for this test alone."""
    files = fsspec.filesystem("s3", use_listings_cache=False)
    return files, f"s3://bucket/{request.node.name[-24:]}"


@pytest.fixture
def another_machine(monkeypatch, tmp_path_factory):
    """Moves to a cache with no runs or data. It has the same hardware, and so the same kernels."""

    def move():
        cache = tmp_path_factory.mktemp("cache")
        for kind in ("kernels", "timings", "probes", "layers"):
            if (storage.cache_folder() / kind).exists():
                shutil.copytree(storage.cache_folder() / kind, cache / kind)
        monkeypatch.setenv("TUNESMITH_CACHE", str(cache))
        monkeypatch.chdir(tmp_path_factory.mktemp("home"))

    return move


def test_a_run_on_s3_is_killed_resumed_elsewhere_and_exported_to_gcs(
    s3, llama, data, tmp_path, another_machine
):
    (files, url), options = s3, OPTIONS | {"max_steps": 200, "checkpoint_every": 10}
    files.put(str(data), f"{url}/data/rows.jsonl")
    whole = tunesmith.train(llama, data, output=tmp_path / "whole", **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = ["-m", "tunesmith", "train", llama, f"{url}/data", "-o", f"{url}/run", *flags]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL) as process:
        while not files.glob(f"{url}/run/checkpoints/*/checkpoint.json"):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert not files.exists(f"{url}/run/summary.json")
    files.pipe(f"{url}/run/checkpoints/step-190/optimizer.safetensors", b"half of an upload")

    files.pipe(f"{url}/run/checkpoints/step-10-best/checkpoint.json", b'{"files": {}}')

    another_machine()
    with pytest.raises(RunError, match="has not finished"):
        tunesmith.train(llama, data, output=f"{url}/run", **options)
    resumed = tunesmith.resume(f"{url}/run")
    assert "Resuming after step" in (resumed.path / "run.log").read_text()
    files.get(f"{url}/run", str(tmp_path / "fetched"), recursive=True)
    tiny.assert_same_run(whole.path, tmp_path / "fetched")
    assert (tmp_path / "fetched" / "report.html").exists()
    kept = {path.name for path in (tmp_path / "fetched" / "checkpoints").iterdir()}
    assert {"step-10-best", "step-200"} < kept
    assert len(kept) == 3

    another_machine()
    assert tunesmith.export(f"{url}/run", "gs://bucket/model") == "gs://bucket/model"
    fsspec.filesystem("gs").get("bucket/model", str(tmp_path / "model"), recursive=True)
    both = (tmp_path / "model", whole.export(tmp_path / "local"))
    torch.testing.assert_close(*(tiny.logits_of(tiny.load_stock(folder)) for folder in both))
    assert tunesmith.generate("gs://bucket/model", "Who?") == whole.generate("Who?")
    with pytest.raises(ExportError, match="--overwrite"):
        resumed.export("gs://bucket/model")


def test_workers_and_a_stream_meet_at_a_url(s3, train, llama, data):
    files, url = s3
    files.put(str(data), f"{url}/rows.jsonl")
    options = OPTIONS | {"max_steps": 8, "stream": True, "devices": 2}
    run = tunesmith.train(llama, f"{url}/rows.jsonl", output=f"{url}/run", **options)
    tiny.assert_close_runs(train(stream=True, max_steps=8).path, run.path, 1e-4)
    assert files.exists(f"{url}/run/summary.json")
    assert not files.find(f"{url}/run/tokens/windows")


def test_data_at_a_url_is_read_as_a_file_is_and_named_by_its_url(s3, llama, data):
    files, url = s3
    files.pipe({f"{url}/a.jsonl": data.read_bytes() + b"{]\n", f"{url}/b.csv": b"x,y\n1,2\n"})
    expected = tunesmith.inspect(llama, data, limit=0).examples
    for name in (f"{url}/a.jsonl", f"{url}/*.jsonl"):
        found = tunesmith.inspect(llama, name, limit=0)
        assert [e.ids for e in found.examples] == [e.ids for e in expected]
        assert [(s.file, s.row) for s in found.skipped] == [(f"{url}/a.jsonl", 23)]
    files.pipe(f"{url}/a.jsonl", data.read_bytes().splitlines()[0])
    assert tunesmith.inspect(llama, f"{url}/a.jsonl").read == 1
    with pytest.raises(DataError, match=f"{url}/c.jsonl: there is no file"):
        tunesmith.inspect(llama, f"{url}/c.jsonl")


def test_a_place_that_is_not_free_or_writable_is_refused_before_training(s3, train, llama, data):
    files, url = s3
    files.pipe(f"{url}/notes.txt", b"mine")
    with pytest.raises(RunError, match="not a tunesmith run"):
        tunesmith.train(llama, data, output=url, overwrite=True)
    with pytest.raises(ExportError, match=r"notes\.txt"):
        train().export(url, overwrite=True)
    with pytest.raises(StorageError, match="s3://absent/run cannot be written"):
        tunesmith.train("no/model", data, output="s3://absent/run")
    assert files.find(url) == [f"{url[5:]}/notes.txt"]
    assert not files.exists("absent")


def test_a_failed_upload_is_retried_and_the_local_copy_is_kept(s3, llama, data, monkeypatch):
    (files, url), put, tries = s3, type(s3[0])._put_file, []

    async def failing(self, local, name, **options):
        tries.append(name)
        if "/adapter/" in name and (is_down or tries.count(name) % 2):
            raise ConnectionError("the line went dead")
        return await put(self, local, name, **options)

    monkeypatch.setattr(remote, "RETRY_SECONDS", (0.01,))
    monkeypatch.setattr(type(files), "_put_file", failing)
    type(files).clear_instance_cache()
    is_down = True
    with pytest.raises(StorageError, match="Nothing is lost"):
        tunesmith.train(llama, data, output=url, max_steps=3, **OPTIONS)
    assert not files.glob(f"{url}/checkpoints/*/checkpoint.json")
    assert not files.exists(f"{url}/summary.json")
    is_down = False
    assert tunesmith.resume(url).summary.steps == 3
    assert json.loads(files.cat(f"{url}/summary.json"))["steps"] == 3
    type(files).clear_instance_cache()


def test_a_run_that_was_replaced_or_deleted_is_not_served_from_the_cache(
    s3, llama, data, another_machine
):
    (files, url), first_cache = s3, os.environ["TUNESMITH_CACHE"]
    tunesmith.train(llama, data, output=url, max_steps=2, **OPTIONS)
    another_machine()
    tunesmith.train(llama, data, output=url, max_steps=3, overwrite=True, **OPTIONS)
    os.environ["TUNESMITH_CACHE"] = first_cache
    assert tunesmith.resume(url).summary.steps == 3
    files.rm(url, recursive=True)
    assert tunesmith.train(llama, data, output=url, max_steps=1, **OPTIONS).summary.steps == 1


def test_hosts_agree_on_a_checkpoint_and_two_runs_never_mix(s3, train, another_machine):
    (_, url), first = s3, RunFolder(s3[1])
    shutil.copytree(train(checkpoint_every=2).path, first.path)
    (first.path / "summary.json").unlink()
    ahead = (first.checkpoints / "step-4").rename(first.path / "aside")
    first.send_and_wait()
    ahead.rename(first.checkpoints / "step-4")  # and its host died before it could upload that
    assert checkpoints.newest(first.fetch().checkpoints).name == "step-4"
    assert checkpoints.newest(first.fetch(exactly=True).checkpoints).name == "step-2"

    another_machine()
    RunFolder(url).fetch().clear()
    with pytest.raises(StorageError, match="another run has taken"):
        first.send_and_wait()


def zero_the_tail(files, name):
    files.pipe(name, files.cat(name)[:-64] + bytes(64))


def test_a_damaged_checkpoint_at_a_url_gives_way_and_is_replaced(
    s3, train, told, tmp_path, another_machine
):
    (files, url), whole = s3, train(checkpoint_every=2).path
    files.put(str(whole), url, recursive=True)
    files.rm([f"{url}/summary.json", f"{url}/adapter"], recursive=True)
    zero_the_tail(files, weights := f"{url}/checkpoints/step-4/adapter/adapter_model.safetensors")
    another_machine()
    tunesmith.resume(url)
    assert "step-4 is damaged" in told.text
    assert "Resuming after step 2" in told.text
    files.get(url, str(tmp_path / "fetched"), recursive=True)
    tiny.assert_same_run(whole, tmp_path / "fetched")
    assert files.cat(weights) == (whole / "adapter/adapter_model.safetensors").read_bytes()


def test_a_damaged_local_copy_of_a_checkpoint_is_fetched_again(s3, train):
    files, url = s3
    files.put(str(train(checkpoint_every=2).path), url, recursive=True)
    files.rm(f"{url}/summary.json")
    (only,) = checkpoints.listed(RunFolder(url).fetch().checkpoints)
    zero_the_tail(fsspec.filesystem("file"), str(only / "optimizer.safetensors"))
    assert checkpoints.damage(only)
    assert checkpoints.newest(RunFolder(url).fetch().checkpoints) == only


@pytest.mark.parametrize("damaged", ["rows.jsonl", ".versions.json"])
def test_a_download_is_repeated_only_if_its_copy_is_damaged(data, damaged):
    url = data.rename(data.with_name("rows.jsonl")).as_uri()
    copy = remote.download(url)
    content, inode = copy.read_bytes(), copy.stat().st_ino
    assert remote.download(url).stat().st_ino == inode
    zero_the_tail(fsspec.filesystem("file"), str(copy.with_name(damaged)))
    assert remote.download(url).read_bytes() == content


def test_a_password_in_a_url_is_refused_and_not_repeated(llama):
    with pytest.raises(StorageError, match="holds a password") as refusal:
        tunesmith.inspect(llama, "ftp://me:secret@127.0.0.1/rows.jsonl")
    assert "secret" not in str(refusal.value)


def test_a_gguf_file_goes_up_with_its_modelfile(s3, train):
    files, url = s3
    run = train()
    run.export(f"{url}/tiny.gguf", check=False)
    run.export(f"{url}/tiny.gguf", check=False, overwrite=True)
    assert b"-f tiny.Modelfile" in files.cat(f"{url}/tiny.md")
    files.pipe(f"{url}/my-notes.md", b"mine")
    with pytest.raises(ExportError, match="no export wrote it"):
        run.export(f"{url}/my notes.gguf", overwrite=True)
    assert files.cat(f"{url}/tiny.gguf", 0, 4)[:4] == b"GGUF"
    assert b"FROM ./tiny.gguf" in files.cat(f"{url}/tiny.Modelfile")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with clouds.hub() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_TOKEN", "hf_writes")
        yield server.repos


def test_an_export_to_the_hub_is_private_and_has_a_card(hub, train, tmp_path, monkeypatch, told):
    run = train()
    run.export("hf://someone/tuned")
    repository = hub["someone/tuned"]
    assert repository["private"]
    assert b"someone/tuned" in repository["files"]["README.md"]
    expected = (run.export(tmp_path / "local") / "model.safetensors").read_bytes()
    assert repository["files"]["model.safetensors"] == expected

    with pytest.raises(ExportError, match="--overwrite"):
        run.export("hf://someone/tuned")
    run.export("hf://someone/tuned", to="adapter", overwrite=True, public=True)
    assert repository["private"]
    assert "stays private" in told.text
    assert "model.safetensors" not in repository["files"]
    run.export("hf://someone/open", public=True)
    assert not hub["someone/open"]["private"]
    with pytest.raises(ExportError, match="is public"):
        run.export("hf://someone/open", overwrite=True)
    with pytest.raises(ExportError, match="hf://user/repo"):
        run.export("hf://tuned")
    run.export("hf://someone/small.gguf", check=False)
    assert hub["someone/small.gguf"]["files"]["small.gguf"].startswith(b"GGUF")
    assert str(tmp_path.parent).encode() not in b"".join(hub["someone/open"]["files"].values())
    monkeypatch.setenv("HF_TOKEN", "hf_reads")
    with pytest.raises(ExportError, match="a token that may write"):
        run.export("hf://someone/third")


def test_a_run_at_a_url_is_lengthened_on_another_machine(s3, train, llama, data, another_machine):
    url, options = s3[1], {"max_steps": 4, "batch_size": 4, "samples": 0}
    here = tunesmith.resume(train(learning_rate=None, rank=None).path, max_steps=7)
    tunesmith.train(llama, data, output=url, device="cpu", **options)
    another_machine()
    tunesmith.resume(url, max_steps=7)
    another_machine()
    there = tunesmith.resume(url)
    assert there.summary.steps == 7
    assert (there.path / "checkpoints/result-4/adapter_config.json").exists()
    tiny.assert_same_run(here.path, there.path)
