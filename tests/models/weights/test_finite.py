import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tunesmith
from tests.exporters.test_export import peft_adapter
from tunesmith.errors import ModelError
from tunesmith.models.weights import stored


def spoil(file, key, value):
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    tensors[key].view(-1)[-1] = value
    save_file(tensors, file, metadata={"format": "pt"})


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_every_command_names_the_tensor(train, llama, data, tmp_path, monkeypatch, value):
    monkeypatch.setattr(stored, "_BLOCK_VALUES", 1000)
    model, key = shutil.copytree(llama, tmp_path / "model"), "model.layers.1.mlp.up_proj.weight"
    tunesmith.generate(model, "Who?", max_new_tokens=1)  # the sound file's scan is now cached
    spoil(model / "model.safetensors", key, value)
    for command in (
        lambda: train(model=model),
        lambda: train(model=model, stream_layers=2),
        lambda: tunesmith.generate(model, "Who?"),
        lambda: tunesmith.evaluate(model, data),
        lambda: tunesmith.predict(model, data, tmp_path / "out.jsonl", labels=["a", "b"]),
        lambda: tunesmith.export(model, tmp_path / "out"),
        lambda: tunesmith.export(model, tmp_path / "out.gguf", check=False),
    ):
        with pytest.raises(ModelError, match=f"{key} holds NaN or infinite"):
            command()
    assert not (tmp_path / "run").exists()


def test_an_adapter_s_tensor_is_named(llama, tmp_path):
    peft_adapter(llama, tmp_path)
    key = "model.layers.0.self_attn.v_proj.lora_B.weight"
    spoil(tmp_path / "adapter_model.safetensors", f"base_model.model.{key}", torch.nan)
    with pytest.raises(ModelError, match=f"{key} holds NaN"):
        tunesmith.load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu])
def test_each_8_bit_value_is_judged_as_torch_decodes_it(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert [stored.is_finite(x) for x in values.split(1)] == values.float().isfinite().tolist()
