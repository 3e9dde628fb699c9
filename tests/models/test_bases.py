"""A run's base model is known by its contents: found where it has gone, and refused if changed."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tunesmith
from tests import tiny
from tests.models.test_sources import hub  # noqa: F401
from tunesmith.errors import ModelError
from tunesmith.exporters.job import base_of
from tunesmith.models import sources
from tunesmith.models.targets import find_target
from tunesmith.runs.folder import find_weights, run_around


@pytest.fixture
def base(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "project" / "base")


def change_one_weight(folder):
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] += 1
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def base_folder(name):
    found = base_of(find_target(find_weights(str(name))), run_around(str(name)))
    return found and found.base.repository.folder


def test_a_changed_base_is_refused_by_every_command(train, base, data, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_SAMPLE_BYTES", 8)  # as in a large file, the samples miss it
    monkeypatch.setattr(sources, "_SAMPLES", 1)
    run = train(model=base).path
    change_one_weight(base)
    for command in (
        lambda: tunesmith.generate(run, "Who?"),
        lambda: tunesmith.evaluate(run, data),
        lambda: tunesmith.predict(run, data, tmp_path / "out.jsonl"),
        lambda: tunesmith.export(run, tmp_path / "out"),
        lambda: tunesmith.compare(run, data),
        lambda: tunesmith.serve(run, block=False),
        lambda: train("further", model=run),
        lambda: tunesmith.train(config=run / "config.yaml", output=tmp_path / "again"),
    ):
        with pytest.raises(ModelError, match="base has changed"):
            command()
    edit(run / "adapter/tunesmith-adapter.json", base_revision=None)
    assert base_folder(run) == base


def test_a_base_that_is_touched_renamed_or_moved_is_found(train, base, tmp_path):
    run = train("project/run", model=base).path
    os.utime(base / "model.safetensors", (1, 1))
    assert base_folder(run) == base
    original = base.rename(base.with_name("original"))
    change_one_weight(shutil.copytree(original, base))
    assert base_folder(run) == original
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    exported = tunesmith.export(moved / "run", tmp_path / "out", to="adapter")
    config = json.loads((exported / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(moved / "original")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_keeps_its_base_when_that_is_lengthened(train, method):
    parent = train("parent", method="full", max_steps=2).path
    before = tiny.logits_of(tiny.load_stock(parent / "model"))
    child = train("child", model=parent, method=method, max_steps=1).path
    tunesmith.resume(parent, max_steps=4)
    assert not torch.equal(tiny.logits_of(tiny.load_stock(parent / "model")), before)
    assert torch.equal(tiny.logits_of(tiny.load_stock(base_folder(child))), before)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_whole_model_is_never_set_beside_a_changed_base(train, base, tmp_path, told, method):
    run = train(model=base, method=method, max_steps=1)
    exported = run.export(tmp_path / "out", check=False)
    assert base_folder(run.path) == base_folder(exported) == base
    change_one_weight(base)
    assert base_folder(exported if method == "lora" else run.path) is None
    assert "base has changed" in told.text


def test_a_copy_of_a_base_from_the_hub_is_that_base(hub, train, base, monkeypatch):  # noqa: F811
    monkeypatch.setenv("HF_TOKEN", "hf_reads")
    run = train(model="org/mine", max_steps=1).path
    edit(run / "adapter/adapter_config.json", base_model_name_or_path=str(base))
    assert base_folder(run) == base
    change_one_weight(base)
    with pytest.raises(ModelError, match="base has changed"):
        tunesmith.load(run)


@pytest.mark.parametrize("name", ["secret-run", "clients/acme", "runs/acme", "a/b/c", "x/y.gguf"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, tmp_path, monkeypatch):
    (tmp_path / "clients").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tunesmith.models.hub.download", lambda *_: pytest.fail("it was sent"))
    with pytest.raises(ModelError, match="no such folder"):
        tunesmith.load(name)
