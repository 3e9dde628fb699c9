"""Which files and tensors are loaded from a folder that holds several, against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tunesmith
from tests import tiny
from tests.models.test_sources import edit_config
from tests.models.weights.test_placement import loaded
from tunesmith.errors import ModelError
from tunesmith.models.targets import find_target

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(llama, tmp_path):
    """A model with no weights yet."""
    return shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))


@pytest.fixture
def state(llama):
    return {key: weight.clone() for key, weight in load_file(llama / "model.safetensors").items()}


def write(folder, name, state):
    """Save `state` as the file `name`, or if that is an index, as two shards that it lists."""
    if name.endswith(".index.json"):
        stem, suffix = name.split(".")[:2]
        places = {key: f"{stem}-0000{1 + ('mlp' in key)}-of-00002.{suffix}" for key in state}
        for shard in set(places.values()):
            write(folder, shard, {key: state[key] for key in state if places[key] == shard})
        (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    elif name.endswith(".bin"):
        torch.save(state, folder / name)
    else:
        save_file(state, folder / name, metadata={"format": "pt"})


def assert_loads_as(folder, reference):
    expected = tiny.load_stock(reference).state_dict()
    torch.testing.assert_close(loaded(folder).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors", INDEX],
        ["model.safetensors", "pytorch_model.bin"],
        ["model.safetensors", "model.fp16.safetensors"],
        [INDEX, "pytorch_model.bin"],
        ["pytorch_model.bin", "pytorch_model.bin.index.json"],
        ["pytorch_model.bin", "best.safetensors"],
    ],
    ids=" ".join,
)
def test_the_files_that_transformers_loads_are_chosen_and_the_rest_named(
    folder, state, told, names
):
    for scale, name in enumerate(names, 1):
        write(folder, name, {key: weight * scale for key, weight in state.items()})
    assert_loads_as(folder, folder)
    assert f"and not {names[1].split('.')[0]}" in told.text


def test_an_index_whose_shards_are_gone_does_not_change_the_weights_or_the_revision(
    folder, llama, state
):
    write(folder, INDEX, state)
    for shard in folder.glob("model-*"):
        shard.unlink()
    shutil.copy(llama / "model.safetensors", folder)
    assert_loads_as(folder, llama)
    assert find_target(str(folder)).base.revision() == find_target(str(llama)).base.revision()


@pytest.mark.parametrize("name", ["best.safetensors", "best.safetensors.index.json"])
def test_a_file_that_the_config_names_comes_first_and_is_not_named_in_an_export(
    folder, llama, state, tmp_path, name
):
    write(folder, "model.safetensors", {key: weight * 2 for key, weight in state.items()})
    write(folder, name, state)
    edit_config(folder, transformers_weights=name)
    assert_loads_as(folder, folder)
    assert_loads_as(tunesmith.export(folder, tmp_path / "out", check=False), llama)


def test_shards_with_no_index_are_read_once_they_are_one_whole_set(folder, llama, state):
    write(folder, INDEX, state)
    (folder / INDEX).write_text("{}")
    with pytest.raises(ModelError, match="or delete it"):
        loaded(folder)
    (folder / INDEX).unlink()
    write(folder, "model.fp16.safetensors", state)
    with pytest.raises(ModelError, match="Move all but one"):
        loaded(folder)
    (folder / "model.fp16.safetensors").unlink()
    aside = (shard := folder / "model-00002-of-00002.safetensors").rename(folder / "aside")
    with pytest.raises(ModelError, match="only 1 of the 2 files"):
        loaded(folder)
    aside.rename(shard)
    assert_loads_as(folder, llama)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"module._orig_mod.{key}",
        lambda key: key.replace(".mlp", "._checkpoint_wrapped_module._orig_mod.mlp"),
    ],
)
def test_a_model_that_was_saved_while_wrapped_is_read_and_exported_unwrapped(
    folder, llama, state, tmp_path, wrap
):
    write(folder, "model.safetensors", {wrap(key): weight for key, weight in state.items()})
    assert_loads_as(folder, llama)
    export = tunesmith.export(folder, tmp_path / "out", check=False)
    torch.testing.assert_close(load_file(export / "model.safetensors"), state)


@pytest.mark.parametrize(
    ("key", "depth"),
    [(None, 1), ("model.layers.0.self_attn.q_proj.bias", 2), ("model.norm.bias", 2)],
)
def test_weights_that_the_config_leaves_out_are_refused(train, folder, state, tmp_path, key, depth):
    write(folder, "model.safetensors", state | ({key: torch.ones(32)} if key else {}))
    edit_config(folder, num_hidden_layers=depth)
    with pytest.raises(ModelError, match=f"does not use {key or 'model.layers.1.'}"):
        train(model=folder)
    tiny.load_stock(folder).save_pretrained(tiny.save_tokenizer(tmp_path / "as meant"))
    assert_loads_as(tmp_path / "as meant", folder)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_tensors_outside_the_model_reach_the_export(train, folder, state, tmp_path, method):
    names = ("mtp.fc.weight", "model.layers.2.eh_proj.weight", "v_head.summary.weight")
    others = {name: torch.randn(4, 4) for name in names}
    write(folder, "model.safetensors", state | others)
    edit_config(folder, num_nextn_predict_layers=1)
    export = train(model=folder, method=method, max_steps=1).export(tmp_path / "out", check=False)
    written = load_file(export / "model.safetensors")
    assert written.keys() == {*state, *others}
    torch.testing.assert_close({name: written[name] for name in others}, others)


def test_a_trainers_checkpoint_with_old_buffers_and_a_tied_head_is_quiet(folder, state, told):
    state["lm_head.weight"] = state["model.embed_tokens.weight"].clone()
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    write(folder, "model.safetensors", state)
    for name in ("training_args.bin", "optimizer.bin", "scheduler.pt", "._model.safetensors"):
        (folder / name).touch()
    assert_loads_as(folder, folder)
    assert not told.text


def test_a_damaged_conversion_is_made_again(folder, llama, state):
    write(folder, "pytorch_model.bin", state)
    (converted,) = find_target(str(folder)).base.weight_files()
    inode = converted.stat().st_ino
    assert find_target(str(folder)).base.weight_files()[0].stat().st_ino == inode
    converted.write_bytes(converted.read_bytes()[:-64] + bytes(64))
    assert_loads_as(folder, llama)


def test_a_bin_file_that_is_cut_short_or_nested_says_which(folder, llama, state):
    write(folder, "pytorch_model.bin", {"model": state, "step": 3})
    with pytest.raises(ModelError, match="Save just the weights"):
        loaded(folder)
    write(folder, "pytorch_model.bin", state)
    assert_loads_as(folder, llama)
    (file := folder / "pytorch_model.bin").write_bytes(file.read_bytes()[:9000])
    with pytest.raises(ModelError, match="cut short"):
        loaded(folder)
