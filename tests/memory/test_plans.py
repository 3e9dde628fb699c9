import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tunesmith
from tests import tiny
from tunesmith.backends import machines, memory
from tunesmith.backends.cuda.attention import Varlen
from tunesmith.backends.devices import Compute, choose_compute
from tunesmith.backends.kernels import choose_kernels
from tunesmith.cli import main
from tunesmith.errors import ConfigError, FitError
from tunesmith.memory import estimate, search, timing
from tunesmith.memory import layer as memory_of_a_layer
from tunesmith.memory.activations import LayerSetup
from tunesmith.memory.job import PlannedJob
from tunesmith.memory.model_shape import ModelShape
from tunesmith.memory.workload import Workload
from tunesmith.models.adapters import lora
from tunesmith.models.forward import tiny_config
from tunesmith.models.forward.base import sizes_of
from tunesmith.models.forward.packed import Fusion, PackedForward
from tunesmith.models.forward.probe import matching_blocks
from tunesmith.models.layers import Dropout
from tunesmith.models.sources import ModelSource, Repository
from tunesmith.models.structure import decoder_layers
from tunesmith.ops.kernels import Kernels
from tunesmith.ops.pack import Pack

GIB = 2**30
LLAMA_2_7B = transformers.LlamaConfig(max_position_embeddings=4096, dtype="bfloat16")


@pytest.fixture(scope="module")
def seven_b(tmp_path_factory):
    """Only a config."""
    LLAMA_2_7B.save_pretrained(folder := tmp_path_factory.mktemp("7b"))
    return folder


def source_of(config):
    return ModelSource(Repository("model", Path(), commit="0"), config)


def test_full_training_of_7b_fits_an_h100_and_the_naive_way_is_explained(seven_b, capsys):
    plan = tunesmith.plan(seven_b, hardware="h100-80gb", method="full")
    assert (plan.fits, plan.parameters, plan.levers.offload_optimizer) == (
        True,
        6_738_415_616,
        True,
    )
    assert 8 * plan.parameters < plan.peak_memory_bytes < 75 * GIB
    assert plan.host_memory["training"].optimizer == 8 * plan.parameters
    assert plan.naive_memory.total > 16 * plan.parameters > 100e9
    assert main(["plan", str(seven_b), "--hardware", "h100-80gb", "--method", "full"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert all(words in out for words in ("It fits", "16 bytes a parameter", "estimates"))
    assert f"Memory options: {plan.describe_levers()}." in out
    assert " tokens, gradient checkpointing on " in plan.describe_levers()


MACHINES = ["h100-80gb", "a100-40gb", "rtx4090", "rtx4060", "rx7900xtx", "t4", "m1-16gb", "m4-64gb"]


@pytest.mark.parametrize("hardware", MACHINES)
def test_lora_on_7b_fits_common_machines(seven_b, hardware):
    plan = tunesmith.plan(seven_b, hardware=hardware)
    assert plan.fits
    assert plan.trainable_parameters == 39_976_960
    assert bool(plan.levers.stream_layers) == (hardware in ("rtx4060", "t4", "m1-16gb"))


def test_gpt_oss_20b_takes_750_000_tokens_on_an_h100_with_tiles_and_offloading(tmp_path):
    mxfp4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn", "router", "lm_head"]}
    sizes = {"num_hidden_layers": 24, "num_local_experts": 32, "max_position_embeddings": 2**20}
    config = transformers.GptOssConfig(dtype="bfloat16", quantization_config=mxfp4, **sizes)
    config.save_pretrained(tmp_path)
    asked = {"hardware": "h100-80gb", "max_length": 750_000, "batch_size": 1}
    plan = tunesmith.plan(tmp_path, **asked)
    assert (plan.fits, plan.longest, round(plan.parameters / 1e9)) == (True, 750_000, 21)
    assert "MLPs tiled by" in plan.describe_levers()
    assert plan.host_memory["training"].activations >= 24 * 750_000 * 2880 * 2
    assert not tunesmith.plan(tmp_path, tile_tokens=0, **asked).fits


def test_a_t4_s_host_is_not_expected_to_cache_more_than_it_holds():
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(dtype="bfloat16", **sizes)
    machine = machines.other_machine("t4", None, None)
    work = Workload(2048, 2048, step_tokens=2048, mean_length=2048)
    job = PlannedJob(ModelShape(source_of(config)), work, machine, "lora", True, rank=16)
    options = tunesmith.config.MemoryOptions(2048, stream_layers=32)
    roomy = replace(job, machine=replace(machine, host_budget=64 * GIB))
    uncached = 13.9e9 - machine.host_budget  # at the least, and read in both passes
    slower = timing.step_seconds(job, options) - timing.step_seconds(roomy, options)
    assert slower > 2 * uncached / machine.disk_speed > 0


def test_bf16_on_a_t4_gets_a_warning_and_a_longer_time(llama, data, told):
    usual = tunesmith.plan(llama, data, hardware="t4")
    assert "emulates" not in told.text
    assert tunesmith.plan(llama, data, hardware="t4", precision="bf16").seconds > usual.seconds
    assert "only emulates bf16" in told.text


def test_a_plan_for_another_machine_needs_no_bitsandbytes_here(llama, data, monkeypatch):
    monkeypatch.setattr("tunesmith.setup.run_spec.bitsandbytes", None)
    assert tunesmith.plan(llama, data, hardware="t4", quantize="nf4").fits


def test_with_room_to_spare_no_memory_option_is_used(llama, data, capsys):
    assert main(["plan", str(llama), str(data), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"]
    assert plan["parameters"] == tiny.random_model("llama").num_parameters()
    assert {name for name, value in plan["levers"].items() if value} == {
        "pack_tokens",
        "stream_from",
    }


def test_what_does_not_fit_is_refused_before_any_weights_are_needed(train, seven_b, tmp_path):
    with pytest.raises(FitError, match=r"does not fit in 4\.00 GiB.*\nTo fit, use --method lora"):
        train(model=tiny.save_tokenizer(seven_b), method="full", memory="4GiB")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"hardware": "t4", "memory": "3GiB", "max_length": 4096}, "--max-length"),
        ({"hardware": "t4", "memory": "1GiB"}, "--memory"),
        ({"hardware": "t4", "stream_layers": 0}, "--quantize"),
    ],
)
def test_a_suggested_change_does_fit(seven_b, options, flag):
    plan = tunesmith.plan(seven_b, **options)
    assert not plan.fits
    value = " ".join(plan.suggestions).partition(flag)[2].split()[0].strip(".),")
    assert tunesmith.plan(seven_b, **options | {flag[2:].replace("-", "_"): value}).fits


def test_quantisation_is_suggested_and_never_turned_on(seven_b):
    plan = tunesmith.plan(seven_b, hardware="h100-80gb", method="full", batch_size=2)
    assert "--optimizer adamw8bit" in plan.suggestions[0]
    assert plan.host_memory["training"].optimizer == 8 * plan.parameters


@pytest.mark.parametrize("gib", [8, 70, 90])
def test_a_mac_is_never_offered_the_8_bit_optimizer_and_refuses_it(seven_b, gib):
    asked = {"hardware": "m1-16gb", "method": "full", "memory": f"{gib}GiB", "max_length": 256}
    assert "adamw8bit" not in " ".join(tunesmith.plan(seven_b, **asked).suggestions)
    with pytest.raises(ConfigError, match="no 8-bit AdamW for MPS"):
        tunesmith.plan(seven_b, optimizer="adamw8bit", **asked)


@pytest.mark.parametrize("options", [{"hardware": "h100"}, {"memory": "3"}, {"memory": "lots"}])
def test_unknown_hardware_and_sizes_are_refused(seven_b, options):
    with pytest.raises(ConfigError, match=r"h100-80gb|as 3GiB"):
        tunesmith.plan(seven_b, **options)


SIZES = ModelShape(source_of(LLAMA_2_7B))


@given(
    st.sampled_from([*MACHINES, "tpu-v5e"]),
    st.sampled_from(["lora", "full", "inference"]),
    st.integers(16, 8192),
    st.integers(1, 140),
)
def test_a_plan_fits_when_any_can_and_more_memory_is_never_slower(name, method, length, gib):
    work = Workload(
        length, 4 * length, step_tokens=8 * length, mean_length=length, longest_held_out=length
    )
    job = PlannedJob(
        SIZES, work, machines.other_machine(name, None, gib * GIB), method, True, rank=16
    )
    chosen = search.choose(job, {})
    roomier = replace(job, machine=replace(job.machine, budget=2 * gib * GIB))
    if search.fits(job, chosen):
        assert search.peak(job, chosen) < gib * GIB
        seconds = timing.step_seconds(roomier, search.choose(roomier, {}))
        assert seconds <= timing.step_seconds(job, chosen)
    else:
        assert not any(
            search.fits(job, rung) for ladder in search._ladders(job, {}) for rung in ladder
        )
    if method != "inference":
        assert estimate.evaluation(job, chosen).total <= estimate.training(job, chosen).total


def test_a_layer_is_measured_whole_when_its_weights_are_multiplied_in_blocks():
    saved = SIZES.activations.saved(LayerSetup("fp32", False, True, (), False, False))
    width, inner = LLAMA_2_7B.hidden_size, LLAMA_2_7B.intermediate_size
    # Two norms' inputs and outputs; q, k, v and attention's output; gate, SiLU, up and product.
    assert saved.per_token == pytest.approx(4 * (8 * width + 4 * inner), rel=0.01)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", [f for f in tiny.FAMILIES if f != "cohere"])
def test_the_estimate_of_a_layer_is_what_autograd_keeps(family, method, precision, cpu_kernels):
    if family == "gpt_oss":
        tiny.require("torch", "2.13", "has no grouped matmul for these experts, and keeps more")
    estimated, measured = saved_by_a_layer(family, method, Compute(memory.CPU, precision))
    assert estimated == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3"])
def test_and_so_on_an_accelerator(family, method, accelerator):
    compute = choose_compute(accelerator, "auto", None)
    estimated, measured = saved_by_a_layer(family, method, compute)
    assert estimated == pytest.approx(measured, rel=0.15)


def test_the_cpus_own_matmul_keeps_no_rounded_copy_of_weights_that_train(cpu_kernels):
    estimated, measured = saved_by_a_layer("llama", "full", Compute(memory.CPU, "bf16", "native"))
    assert estimated == pytest.approx(measured, rel=0.05)


def saved_by_a_layer(family, method, compute):
    """The bytes by the estimate, and as autograd saves them."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "n_inner": 256, "head_dim": 16}
    model = tiny.random_model(family, **sizes).requires_grad_(method == "full").to(compute.device)
    source = source_of(model.config)
    if method == "lora":
        options = tunesmith.config.Settings.parse({"rank": 1})
        lora.new_adapter(model.to(compute.dtype), source, options).attach(model, compute, Dropout())
    kernels = Kernels()
    if compute.device.type == "cuda":
        kernels = Kernels(Varlen(is_flash=compute.precision == "bf16" and sys.platform != "win32"))
    if compute.device.type == "cpu":
        kernels = choose_kernels(compute.backend, torch.float32, sizes_of(model.config))
    fusion = Fusion(matching_blocks(tiny_config.shrink(model.config)), kernels)
    weights, kept = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    forward, layer = PackedForward(model, compute, fusion), decoder_layers(model)[1]
    layer.forward = hooked(layer.forward, note)
    forward(Pack.of([tiny.sequence(range(256))]).to(compute.device)).cross_entropy()
    machine = machines.other_machine("t4", compute.precision, None)
    machine = replace(
        machine,
        kind=compute.device.type,
        matmul=compute.matmul,
        lacks_bf16=compute.precision == "fp16",
        has_cpu_kernels="Numba" in fusion.kernels.names.values(),
    )
    job = PlannedJob(ModelShape(source), Workload(256, 256), machine, method, True, rank=1)
    job = replace(job, blocks=fusion.blocks)
    measured = sum(size for address, size in kept.items() if address not in weights)
    return memory_of_a_layer.saved(job, 256), measured


def hooked(forward, note):
    def run(*args, **kwargs):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return forward(*args, **kwargs)

    return run


@pytest.mark.parametrize(
    "files",
    [
        {
            "a/memory.max": 3 * GIB,
            "a/memory.current": 2 * GIB,
            "a/memory.stat": f"inactive_file {GIB // 2}",
            "a/b/memory.max": "max",
        },
        {
            "memory/memory.limit_in_bytes": 2 * GIB,
            "memory/memory.usage_in_bytes": GIB // 2,
            "memory/memory.stat": "",
        },
    ],
    ids=["a limit on the parent group", "version 1"],
)
def test_a_container_s_limit_is_the_budget(tmp_path, monkeypatch, files):
    for name, content in (files | {"own": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.free_on_host() == 1.5 * GIB


def test_a_70b_model_is_sharded_over_64_gpus_and_marked_as_an_estimate(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(dtype="bfloat16", **sizes).save_pretrained(tmp_path)
    asked = {"hardware": "h100-80gb", "method": "full", "per_device_batch_size": 2}
    plan = tunesmith.plan(tmp_path, devices=64, **asked)
    assert (plan.fits, plan.levers.shard, plan.measured) == (True, True, False)
    training = plan.device_memory["training"]
    assert training.gradients == pytest.approx(4 * 70.55e9 / 64, rel=1e-3)
    assert training.weights > training.gradients
    assert not tunesmith.plan(tmp_path, devices=4, **asked).fits


def test_workers_that_have_room_each_keep_the_whole_model(llama):
    plan = tunesmith.plan(llama, devices=8, hardware="h100-80gb", method="full")
    assert "all weights on each of 8 workers" in plan.describe_levers()


@pytest.mark.parametrize("shard", [False, True])
def test_sharded_workers_hand_freed_pages_back(llama, shard):
    plan = tunesmith.plan(llama, devices=2, device="cpu", method="full", shard=shard)
    assert plan.keep_pages is not shard


def test_the_estimate_holds_the_logits_of_the_longest_row(tmp_path):
    model = tiny.save_model(tmp_path, vocab_size=50_000)
    options = {"device": "cpu", "path": "plain", "pack_tokens": 1, "eval_fraction": 0}
    short = [{"text": f"sea {n}"} for n in range(30)]
    found = []
    for rows in (short, [*short, {"text": "7" * 200}]):
        phases = tunesmith.plan(model, rows, **options).device_memory
        found.append(phases["training"].logits)
    assert found[0] < 200 * 50_000 * 4 <= found[1]
