"""Memory options, and recovery by them, change only rounding. Quantisation stays close."""

import json
import multiprocessing
import weakref

import peft
import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

import tunesmith
from tests import tiny
from tunesmith.backends import HOST, memory
from tunesmith.errors import ConfigError, FitError
from tunesmith.models.weights.streaming import LayerStreamer
from tunesmith.ops.quantized import bitsandbytes
from tunesmith.training import trainer
from tunesmith.training.step import TrainStep

EXACT = {"precision": "fp32", "eval_fraction": 0.1}
FOR_ALL = [
    {"pack_tokens": 1},
    {"pack_tokens": 70},
    {"path": "plain"},
    {"matmul": "torch"},
    {"recompute_layers": 1},
    {"recompute_layers": 2, "offload_activations": True},
    {"offload_optimizer": True},
    {"tile_tokens": 16},
]
EVERYTHING = {"narrow_weights": True, "stream_layers": 2, "offload_activations": True}
EVERYTHING |= {"offload_optimizer": True, "pack_tokens": 70, "tile_tokens": 23}
FOR_FROZEN = [
    {"narrow_weights": True},
    {"stream_layers": 1},
    {"stream_layers": 2, "stream_from": "host"},
    {"stream_layers": 2, "path": "plain"},
    EVERYTHING,
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("bf16"), dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(HOST, "upcast_values", 1000)


def levers_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("options", "lever"),
    [({"dropout": 0.2}, lever) for lever in FOR_ALL + FOR_FROZEN]
    + [({"method": "full"}, lever) for lever in FOR_ALL],
    ids=str,
)
def test_each_memory_option_changes_only_rounding(train, lever, options):
    levered = train("levered", **EXACT, **options, **lever).path
    tiny.assert_close_runs(train("usual", **EXACT, **options).path, levered)
    assert levers_of(levered).items() >= lever.items()


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "mixtral", "gpt_oss", "cohere"])
def test_all_memory_options_together_in_other_families(train, tmp_path, family):
    options = EXACT | {"model": tiny.save_model(tmp_path / family, family, dtype=torch.bfloat16)}
    tiny.assert_close_runs(train("usual", **options).path, train(**options, **EVERYTHING).path)


@pytest.mark.parametrize("streamed", [0, 2])
def test_quantised_experts_are_tiled(train, tmp_path, streamed):
    options = EXACT | {"model": tiny.save_model(tmp_path / "base", "mixtral"), "quantize": "nf4"}
    options |= {"max_steps": 2, "stream_layers": streamed}
    tiny.assert_close_runs(train("usual", **options).path, train(**options, tile_tokens=32).path)


def test_all_memory_options_together_on_an_accelerator(train, accelerator):
    run = train(**EXACT, **EVERYTHING, device=accelerator, stream_from="host")
    tiny.assert_close_runs(train("usual", **EXACT).path, run.path, tolerance=1e-2)


@pytest.mark.parametrize("tile", [0, 8])
def test_a_streamed_layer_is_let_go_before_the_next_is_fetched(train, monkeypatch, tile):
    fetch, alive, order = LayerStreamer.fetch, [], []

    def watched(self, layer, ahead):
        assert not any(reference() for reference in alive)
        weights = fetch(self, layer, ahead)
        alive.extend(weakref.ref(weight.untyped_storage()) for weight in weights.values())
        if weights:  # the rehearsal streams none
            order.append((layer, ahead, len(weights)))
        return weights

    monkeypatch.setattr(LayerStreamer, "fetch", watched)
    train(stream_layers=2, max_steps=1, eval_fraction=0, batch_size=1, tile_tokens=tile)
    assert order == [(0, 1, 7), (1, 2, 7), (1, 0, 7), (0, -1, 7)]


@pytest.mark.parametrize("options", [{"dropout": 0.2}, {"method": "full"}], ids=str)
@pytest.mark.parametrize("failures", [1, 2])
def test_running_out_of_memory_in_mid_step_changes_only_rounding(
    train, monkeypatch, options, failures
):
    options = EXACT | options | {"batch_size": 8, "pack_tokens": 150}
    usual, accumulate, left = train("usual", **options), TrainStep.accumulate, [failures]

    def failing(self, pack, batch, loss_of):
        loss = accumulate(self, pack, batch, loss_of)  # so there is a gradient to throw away
        if batch.step == 2 and left[0]:
            left[0] -= 1
            torch.empty(2**60, dtype=torch.uint8)
        return loss

    monkeypatch.setattr(TrainStep, "accumulate", failing)
    run = train(**options)
    tiny.assert_close_runs(usual.path, run.path)
    assert (run.path / "run.log").read_text().count("Out of memory") == failures
    assert levers_of(run.path) != levers_of(usual.path)


def test_a_run_goes_on_without_onednn_once_that_has_run_out_of_memory(train, monkeypatch):
    if "onednn" not in HOST.working_matmuls("fp32"):
        pytest.skip("oneDNN does not work here")
    usual = train("usual", matmul="onednn", **EXACT)

    def broken(*_):
        raise RuntimeError("could not create a primitive")

    def break_it(*_):
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", broken)

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)  # so that it is put back
    monkeypatch.setattr(trainer.Trainer, "_after_step", break_it)
    tiny.assert_close_runs(usual.path, train(matmul="onednn", **EXACT).path)
    assert not torch.backends.mkldnn.enabled


def test_running_out_of_memory_options_names_the_setting_to_change(train, monkeypatch):
    monkeypatch.setattr(TrainStep, "accumulate", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(FitError, match="--max-length"):
        train()


def train_under_a_cap(model, rows, options):
    """The system refuses memory from step 2 on, beyond a part of what step 1 took."""
    import resource  # Windows has none

    after_step, before = trainer.Trainer._after_step, {}
    torch.set_num_threads(1)

    def capped(self, record):
        after_step(self, record)
        if not before:
            before["data"] = psutil.Process().memory_info().data
            limit = before["data"] + 120 * 2**20
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    trainer.Trainer._after_step = capped
    memory.keep_freed_pages(False)
    memory.keep_freed_pages = lambda keep: None
    tunesmith.train(model, rows, **options)


@pytest.mark.skipif(not psutil.LINUX, reason="RLIMIT_DATA caps mappings only on Linux")
def test_a_run_goes_on_under_a_real_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(HOST, "upcast_values", 2**22)
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 12}
    model = tiny.save_model(tmp_path / "model", initializer_range=0.02, **sizes)
    rows = [{"text": f"{n} " + "It runs to the sea. " * 30} for n in range(12)]
    options = {"batch_size": 4, "max_steps": 3, "device": "cpu", "eval_fraction": 0}
    usual = tunesmith.train(model, rows, output=tmp_path / "usual", **options)
    arguments = (model, rows, options | {"output": tmp_path / "capped"})
    process = multiprocessing.get_context("spawn").Process(target=train_under_a_cap, args=arguments)
    process.start(), process.join()
    assert process.exitcode == 0
    assert "Out of memory" in (tmp_path / "capped" / "run.log").read_text()
    tiny.assert_close_runs(usual.path, tmp_path / "capped")


def test_generation_and_evaluation_take_memory_options_and_give_the_same(train, data, monkeypatch):
    from tunesmith.config import MemoryOptions

    run = train(**EXACT)
    usual = run.generate("Who?", max_new_tokens=8), run.evaluate(data).loss
    tight = MemoryOptions(70, narrow_weights=True, stream_layers=2, tile_tokens=4)
    monkeypatch.setattr("tunesmith.memory.search.choose", lambda *_: tight)
    assert run.generate("Who?", max_new_tokens=8) == usual[0]
    assert run.evaluate(data).loss == pytest.approx(usual[1], rel=1e-5)
    assert run._saved.loaded.placement.model.model.layers[0].mlp.up_proj.weight.is_meta


def rounded_to_nf4(model):
    functional = bitsandbytes().functional
    for name, weight in model.named_parameters():
        if name.endswith(("_proj.weight", "c_attn.weight", "c_fc.weight")):
            # As one row, since its AVX-512 kernel is wrong for rows that are not whole blocks.
            packed = functional.quantize_4bit(weight.data.bfloat16().view(1, -1), quant_type="nf4")
            weight.data = functional.dequantize_4bit(*packed).float().view_as(weight)
    return model


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_qlora_trains_on_nf4_weights_and_merges_into_the_same(train, data, tmp_path, family):
    base = tiny.save_model(tmp_path / "base", family, dtype=torch.bfloat16)
    run = train(
        model=base,
        quantize="nf4",
        precision="fp32",
        eval_data=data,
        target_modules="c_fc" if family == "gpt2" else "v_proj",
    )
    assert run.summary.eval_loss_after < run.summary.eval_loss_before
    examples = tunesmith.inspect(base, data, limit=0).examples
    theirs = peft.PeftModel.from_pretrained(
        rounded_to_nf4(tiny.load_stock(base)), run.path / "adapter"
    )
    merged = run.export(tmp_path / "merged", dtype="fp32")
    losses = [tiny.stock_loss(m, examples).item() for m in (theirs, tiny.load_stock(merged))]
    assert [*losses, run.evaluate(data).loss] == pytest.approx(
        [run.summary.eval_loss_after] * 3, rel=1e-5
    )
    assert json.loads((merged / "tunesmith-export.json").read_text())["base_rounded_to"] == "nf4"


def test_the_8_bit_optimizer_follows_adamw_in_less_space(train):
    options = EXACT | {"method": "full", "learning_rate": 1e-3, "max_steps": 10}
    usual, small = train("usual", **options), train(optimizer="adamw8bit", **options)
    assert small.summary.eval_loss_after == pytest.approx(usual.summary.eval_loss_after, rel=0.01)
    state = load_file(small.path / "checkpoints" / "step-10" / "optimizer.safetensors")
    assert state["model.embed_tokens.weight/state1"].dtype == torch.uint8


@pytest.mark.parametrize(
    "options",
    [
        {"method": "full", "quantize": "nf4"},
        {"quantize": "int8", "stream_layers": 1},
        {"path": "plain", "tile_tokens": 16},
    ],
)
def test_options_that_cannot_go_together_are_refused(train, options):
    with pytest.raises(ConfigError):
        train(**options)


def test_memory_on_mps_levels_off(train, accelerator, monkeypatch, pytestconfig):
    if accelerator != "mps" or pytestconfig.option.simulate:
        pytest.skip("only a real Mac keeps graphs")
    held, after_step = [], trainer.Trainer._after_step

    def watched(self, record):
        after_step(self, record)
        held.append(torch.mps.driver_allocated_memory())

    monkeypatch.setattr(trainer.Trainer, "_after_step", watched)
    train(rows=[{"text": "sea " * n} for n in range(1, 200)], max_steps=600, device="mps")
    assert max(held[400:]) <= 1.1 * max(held[:400])
