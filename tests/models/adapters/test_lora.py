"""Adapters as other tools leave them on disk."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import tunesmith
from tests import tiny
from tests.exporters.test_export import peft_adapter
from tunesmith.errors import ModelError


def assert_exports_as(target, expected):
    merged = tiny.load_stock(tunesmith.export(target, target.with_name("out"), check=False))
    torch.testing.assert_close(tiny.logits_of(merged), tiny.logits_of(expected), atol=5e-4, rtol=0)


def test_a_pickled_adapter_loads_after_the_command_that_its_refusal_gives(llama, tmp_path):
    theirs = peft_adapter(llama, tmp_path / "unused")
    theirs.save_pretrained(folder := tmp_path / "my adapter", safe_serialization=False)
    with pytest.raises(ModelError, match=r"a pickle \(adapter_model\.bin\)") as refusal:
        tunesmith.load(folder)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = refusal.value.remedy.partition(": ")[2]
    subprocess.run(["sh", "-c", command], check=True, env=os.environ | {"PATH": path})
    assert_exports_as(folder, theirs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda key: key.replace("model.layers", "_orig_mod.model.layers"),
        lambda key: "module." + key.replace(".weight", ".default.weight"),
    ],
)
def test_an_adapter_that_was_saved_while_wrapped_is_read(llama, tmp_path, wrap):
    theirs = peft_adapter(llama, tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({wrap(key): weight.clone() for key, weight in load_file(file).items()}, file)
    assert_exports_as(file.parent, theirs)


def test_a_stray_adapter_config_beside_a_whole_model_is_ignored(llama, tmp_path, told):
    merged = peft_adapter(llama, folder := tmp_path / "model").merge_and_unload()
    (folder / "adapter_model.safetensors").unlink()
    merged.save_pretrained(tiny.save_tokenizer(folder))
    assert_exports_as(folder, merged)
    assert "adapter_config.json is ignored" in told.text


def test_an_adapter_beside_its_own_merge_is_not_applied_twice(llama, tmp_path, told):
    merged = peft_adapter(llama, folder := tmp_path / "both").merge_and_unload()
    merged.save_pretrained(tiny.save_tokenizer(folder))
    assert_exports_as(folder, merged)
    assert "both a model and an adapter" in told.text


def test_an_mlx_lm_adapter_adds_what_mlx_lm_adds(llama, tmp_path):
    torch.manual_seed(0)
    name, a, b = "model.layers.1.self_attn.v_proj", torch.randn(32, 4) / 30, torch.randn(4, 16) / 30
    (folder := tmp_path / "adapters").mkdir()
    save_file({f"{name}.lora_a": a, f"{name}.lora_b": b}, folder / "adapters.safetensors")
    config = {"model": str(llama), "fine_tune_type": "lora", "num_layers": 1, "iters": 100}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="lora_parameters"):
        tunesmith.load(folder)
    config["lora_parameters"] = {"rank": 4, "dropout": 0.0, "scale": 20.0}
    (folder / "adapter_config.json").write_text(json.dumps(config))

    expected = tiny.load_stock(llama)
    expected.get_submodule(name).register_forward_hook(lambda _, x, y: y + 20 * (x[0] @ a @ b))
    assert_exports_as(folder, expected)
    translated = tunesmith.export(folder, tmp_path / "peft", to="adapter")
    in_peft = peft.PeftModel.from_pretrained(tiny.load_stock(llama), translated)
    torch.testing.assert_close(tiny.logits_of(in_peft), tiny.logits_of(expected), atol=5e-4, rtol=0)

    save_file({f"{name}.m": torch.ones(16)}, folder / "adapters.safetensors")
    with pytest.raises(ModelError, match=r"mlx_lm\.fuse"):
        tunesmith.load(folder)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["norm"]}, {"target_modules": ["lm_head"]}], ids=str
)
def test_an_adapter_that_is_refused_loads_once_peft_has_merged_it(tmp_path, options):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=False)
    theirs = peft_adapter(base, tmp_path / "adapter", **options)
    with pytest.raises(ModelError, match="merge_and_unload"):
        tunesmith.export(tmp_path / "adapter", tmp_path / "out")
    merged = theirs.merge_and_unload()
    merged.save_pretrained(tiny.save_tokenizer(tmp_path / "merged"))
    assert_exports_as(tmp_path / "merged", merged)


def test_a_learned_prompt_is_not_said_to_be_mergeable(llama, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(tiny.load_stock(llama), config).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"learned prompt \(PROMPT_TUNING\).*\nRun it with PEFT"):
        tunesmith.load(tmp_path)
