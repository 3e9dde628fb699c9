"""Checkpoints that are published quantised, and NF4 on experts and on streamed layers."""

import json
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tunesmith
from tests import families, tiny
from tunesmith.backends.devices import Compute
from tunesmith.backends.memory import CPU
from tunesmith.config import MemoryOptions
from tunesmith.errors import ModelError
from tunesmith.models.targets import find_target


def rewrite(folder, quantization, encode):
    """Quantise a saved model by `encode`, and return the folder of its exact 16-bit twin."""
    encoded, decoded = {}, {}
    for key, weight in load_file(folder / "model.safetensors").items():
        tensors, decoded[key] = encode(key, weight) or ({key: weight}, weight)
        encoded |= tensors
    config, twin = (
        json.loads((folder / "config.json").read_text()),
        tiny.save_tokenizer(folder.with_name("twin")),
    )
    for place, tensors, more in (
        (twin, decoded, {}),
        (folder, encoded, {"quantization_config": quantization}),
    ):
        save_file(
            {key: x.contiguous() for key, x in tensors.items()},
            place / "model.safetensors",
            {"format": "pt"},
        )
        (place / "config.json").write_text(json.dumps(config | more))
    return twin


def mxfp4(folder):
    def encode(key, weight):
        if weight.ndim == 3:
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, shape, dtype=torch.uint8)
            return {f"{key}_blocks": blocks, f"{key}_scales": scales}, convert_moe_packed_tensors(
                blocks, scales
            )
        return None

    return "gpt_oss", rewrite(families.save("gpt_oss", folder), {"quant_method": "mxfp4"}, encode)


def fp8_blocks(folder):
    def encode(key, weight):
        if key.endswith("_proj.weight"):
            scales = (torch.rand(-(-len(weight) // 24), weight.shape[1] // 16) + 1) / 500
            wide = torch.kron(scales, torch.ones(24, 16))[: len(weight)]
            codes = (weight / wide).to(torch.float8_e4m3fn)
            return {key: codes, f"{key}_scale_inv": scales}, (codes.float() * wide).bfloat16()
        return None

    quantization = {"quant_method": "fp8", "weight_block_size": [24, 16]}
    return "qwen3_moe", rewrite(families.save("qwen3_moe", folder), quantization, encode)


def fp8_rows(folder):
    def encode(key, weight):
        if key.endswith("_proj.weight"):
            scales = weight.float().abs().amax(1, keepdim=True) / 448
            codes = (weight / scales).to(torch.float8_e4m3fn)
            unused = {key.replace("weight", "input_scale"): torch.ones(1)}
            return {key: codes, f"{key}_scale": scales, **unused}, (
                codes.float() * scales
            ).bfloat16()
        return None

    quantization = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return "llama", rewrite(families.save("llama", folder), quantization, encode)


def bitsandbytes(folder):
    """As transformers itself saves it, with double quantisation and a layer left out."""
    source = families.save("qwen2", folder.with_name("source"), intermediate_size=128)
    how = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=how, dtype=torch.bfloat16
    )
    model.save_pretrained(tiny.save_tokenizer(folder))
    twin = tiny.load_stock(source, dtype=torch.bfloat16)
    twin.load_state_dict(model.dequantize(torch.bfloat16).state_dict())
    twin.save_pretrained(tiny.save_tokenizer(folder.with_name("twin")))
    return "qwen2", folder.with_name("twin")


@pytest.mark.parametrize("make", [mxfp4, fp8_blocks, fp8_rows, bitsandbytes])
def test_a_quantised_checkpoint_trains_as_its_decoded_twin_and_merges_into_16_bits(
    train, tmp_path, make
):
    family, twin = make(base := tmp_path / "base")
    options = {"precision": "fp32", "max_steps": 2}
    run, expected = train(model=base, **options), train("exact", model=twin, **options)
    tiny.assert_close_runs(run.path, expected.path)
    tiny.assert_close_runs(train("streamed", model=base, stream_layers=3, **options).path, run.path)
    assert run.summary.memory_plan["weights"] < expected.summary.memory_plan["weights"]

    placement = find_target(str(base)).place(Compute(CPU, "fp32"))
    placement.apply(MemoryOptions(), 1)
    assert max(
        placement.model.model.layers[0].parameters(), key=torch.numel
    ).is_meta  # never held wide

    merged = families.load(family, run.export(tmp_path / "out", dtype="fp32"))
    adapted = peft.PeftModel.from_pretrained(families.load(family, twin), run.path / "adapter")
    torch.testing.assert_close(tiny.logits_of(merged), tiny.logits_of(adapted), atol=1e-3, rtol=0)
    exported = load_file(
        run.export(tmp_path / "half", dtype="bf16", check=False) / "model.safetensors"
    )
    assert {weight.dtype for weight in exported.values()} == {torch.bfloat16}


@pytest.mark.parametrize("make", [mxfp4, fp8_blocks])
def test_a_gpu_trains_quantised_experts_as_a_cpu_trains_their_twin(
    train, tmp_path, cuda, told, monkeypatch, make
):
    if launches := sys.modules.get("tests.simulated.triton_launches"):
        monkeypatch.setattr(launches, "interprets", False)
    _, twin = make(base := tmp_path / "base")
    options = {"precision": "fp32", "max_steps": 2, "eval_fraction": 0}
    run = train(model=base, device=cuda, **options)
    tiny.assert_close_runs(run.path, train("exact", model=twin, **options).path)
    assert "is not used" not in told.text
    assert "without one of its speed-ups" not in told.text


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_another_quantisation_is_refused_by_name(tmp_path, method):
    rewrite(families.save("llama", tmp_path / "base"), {"quant_method": method}, lambda *_: None)
    with pytest.raises(ModelError, match=f"(?s)quantised with {method}.*16-bit original"):
        tunesmith.plan(tmp_path / "base")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_nf4_takes_in_the_experts_streams_and_merges(train, data, tmp_path, family):
    base = families.save(family, tmp_path / "base")
    options = {
        "model": base,
        "quantize": "nf4",
        "precision": "fp32",
        "max_steps": 2,
        "eval_data": data,
    }
    run = train(**options, target_modules="q_proj")
    tiny.assert_close_runs(
        run.path, train("streamed", **options, target_modules="q_proj", stream_layers=3).path
    )
    stock, merged = (
        families.load(family, base),
        families.load(family, run.export(tmp_path / "out", dtype="fp32")),
    )
    before, after = (m.model.layers[0].mlp.experts.down_proj for m in (stock, merged))
    assert 0.05 < (after - before).norm() / before.norm() < 0.12
    examples = tunesmith.inspect(base, data, limit=0).examples
    assert tiny.stock_loss(merged, examples).item() == pytest.approx(
        run.summary.eval_loss_after, rel=1e-4
    )


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (
            transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, dtype="bfloat16"),
            {"quantize": "nf4"},
        ),
        (
            transformers.GptOssConfig(
                num_hidden_layers=24,
                num_local_experts=32,
                quantization_config={"quant_method": "mxfp4"},
            ),
            {},
        ),
    ],
    ids=["qwen3-30b-a3b", "gpt-oss-20b"],
)
def test_a_large_mixture_fits_an_rtx4090_with_no_layer_streamed(tmp_path, config, options):
    config.save_pretrained(tmp_path)
    plan = tunesmith.plan(tmp_path, hardware="rtx4090", stream_layers=0, **options)
    assert plan.fits
    assert 0.5 * plan.parameters < plan.peak_memory_bytes
    assert plan.parameters > 20e9
