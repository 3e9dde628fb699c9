import gc
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import tunesmith
from tests import tiny
from tunesmith.cli import main
from tunesmith.data.tokenize.loading import PROBE
from tunesmith.errors import ExportError, ModelError
from tunesmith.exporters import lora_merge
from tunesmith.models.sources import Target
from tunesmith.models.weights import stored

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
TRANSFORMERS_4 = Path(sys.prefix) / "transformers4"


def peft_adapter(base, folder, **options):
    options = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    torch.manual_seed(1)
    model = peft.get_peft_model(tiny.load_stock(base), peft.LoraConfig(**options)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "falcon", "gpt_neox"])
def test_the_adapter_and_the_merged_model_are_the_trained_model(train, data, tmp_path, family):
    base = tiny.save_model(tmp_path / "base", family)
    run = train(model=base, eval_data=data)
    merged = tiny.load_stock(run.export(tmp_path / "merged"))
    adapter = run.export(tmp_path / "adapter", to="adapter")
    adapted = peft.PeftModel.from_pretrained(tiny.load_stock(base), adapter)

    torch.testing.assert_close(tiny.logits_of(merged), tiny.logits_of(adapted), atol=2e-4, rtol=0)
    assert (tiny.logits_of(merged) - tiny.logits_of(tiny.load_stock(base))).abs().max() > 0.01
    merged.config.output_router_logits = False
    loss = tiny.stock_loss(merged, tunesmith.inspect(base, data, limit=0).examples)
    assert loss.item() == pytest.approx(run.summary.eval_loss_after, rel=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_full_training_keeps_embeddings_tied_or_apart(train, data, tmp_path, tied):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=tied)
    run = train(model=base, method="full", eval_data=data)
    model = tiny.load_stock(run.export(tmp_path / "out"))
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight) == tied
    assert len(model.lm_head.weight) == model.config.vocab_size == tiny.VOCABULARY
    loss = tiny.stock_loss(model, tunesmith.inspect(base, data, limit=0).examples)
    assert loss.item() == pytest.approx(run.summary.eval_loss_after, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"r": 16, "lora_alpha": 16},
        {"r": 16, "lora_alpha": 16, "use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\.self_attn\.v_proj": 30}},
        {"target_modules": "all-linear", "lora_dropout": 0.5},
        {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["up_proj"]},
        {"layers_to_transform": 1},
    ],
    ids=str,
)
def test_an_adapter_made_by_peft_loads_and_merges(llama, data, tmp_path, options):
    theirs = peft_adapter(llama, tmp_path / "adapter", **options)
    merged = tiny.load_stock(tunesmith.export(tmp_path / "adapter", tmp_path / "merged"))
    torch.testing.assert_close(tiny.logits_of(merged), tiny.logits_of(theirs), atol=5e-4, rtol=0)
    loss = tiny.stock_loss(theirs, tunesmith.inspect(llama, data, limit=0).examples)
    assert tunesmith.evaluate(tmp_path / "adapter", data).loss == pytest.approx(
        loss.item(), rel=1e-5
    )


@pytest.mark.parametrize("options", [{"lora_bias": True}, {"init_lora_weights": "pissa"}])
def test_an_adapter_option_that_is_not_understood_is_refused(llama, tmp_path, options):
    peft_adapter(llama, tmp_path, **options)
    with pytest.raises(ModelError, match=next(iter(options))):
        tunesmith.load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda key: None if "layers.1" in key else key, "are missing"),
        (lambda key: None if "layers.1" in key and "lora_B" in key else key, "is missing"),
        (lambda key: key.replace("model.layers", "model.blocks"), "not a targeted"),
        (lambda key: "student." + key, "would go unused"),
    ],
)
def test_a_missing_or_unused_adapter_tensor_is_an_error(llama, tmp_path, edit, message):
    peft_adapter(llama, tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({edit(key): w.clone() for key, w in load_file(file).items() if edit(key)}, file)
    with pytest.raises(ModelError, match=message):
        tunesmith.export(file.parent, tmp_path / "merged")
    with pytest.raises(ModelError, match=message):
        tunesmith.generate(file.parent, "Who?")


def test_merging_holds_one_shard_and_never_builds_the_model(train, tmp_path, monkeypatch):
    run = train()
    whole = run.export(tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr("tunesmith.storage.SHARD_BYTES", 20_000)
        patch.setattr(lora_merge, "_BLOCK_VALUES", 200)
        patch.setattr("tunesmith.models.weights.placement.Placement.apply", None)
        sharded = tunesmith.export(run.path, tmp_path / "sharded", check=False)
    shards = [load_file(path) for path in sharded.glob("*.safetensors")]
    assert len(shards) > 3
    assert all(len(s) == 1 or sum(w.nbytes for w in s.values()) <= 20_000 for s in shards)
    torch.testing.assert_close(*(tiny.load_stock(x).state_dict() for x in (whole, sharded)))


@pytest.mark.parametrize(
    ("rate", "asked", "expected"),
    [(0.05, "auto", torch.bfloat16), (1e-4, "auto", torch.float32), (1e-4, "fp16", torch.float16)],
)
def test_a_light_tune_is_not_rounded_away(train, tmp_path, rate, asked, expected):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    folder = train(model=base, learning_rate=rate, precision="fp32").export(
        tmp_path / "out", dtype=asked
    )
    assert {w.dtype for w in load_file(folder / "model.safetensors").values()} == {expected}
    assert tiny.load_stock(folder, dtype="auto").dtype == expected


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["own template", "base model"])
def test_the_export_answers_and_stops_in_plain_transformers(train, tmp_path, template):
    """With ChatML, the turn ends on a token that the base model's configs do not stop on."""
    base = tiny.save_model(tmp_path / "base", template=template)
    run = train(
        model=base, rows=[{"prompt": "2+2=", "completion": "4"}], method="full", max_steps=40
    )
    reply = run.generate("2+2=")
    assert (reply, reply.stopped) == ("4", True)

    folder = run.export(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "2+2="}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = tiny.load_stock(folder).generate(**inputs, max_new_tokens=9)[
        0, inputs.input_ids.shape[1] :
    ]
    assert tokenizer.decode(ids) == ("4<|im_end|>" if template else "4</s>")


def test_an_adapter_is_exported_in_the_dtype_that_is_asked_for(llama, tmp_path, told):
    peft_adapter(llama, source := tmp_path / "adapter")
    trained = safetensors.torch.load((source / "adapter_model.safetensors").read_bytes())
    folder = tunesmith.export(source, tmp_path / "out", to="adapter", dtype="bf16")
    assert "--no-check" not in told.text
    written = load_file(folder / "adapter_model.safetensors")
    torch.testing.assert_close(written, {key: x.bfloat16() for key, x in trained.items()})
    peft.PeftModel.from_pretrained(tiny.load_stock(llama), folder)

    save_file({key: x * 1e8 for key, x in trained.items()}, source / "adapter_model.safetensors")
    with pytest.raises(ExportError, match=r"(?s)not finite in torch\.float16.*--dtype fp32"):
        tunesmith.export(source, tmp_path / "large", to="adapter", dtype="fp16")
    tunesmith.export(source, tmp_path / "large", to="adapter", dtype="fp32", check=False)
    assert "--no-check do not apply" in told.text


def test_a_base_model_that_saw_only_text_stays_one(train, tmp_path):
    base = tiny.save_model(tmp_path / "base", template=None)
    run = train(model=base, rows=[{"text": "It runs to the sea."}], method="full", max_steps=40)
    assert (reply := run.generate("It runs"), reply.stopped) == (" to the sea.", True)
    assert (
        transformers.AutoTokenizer.from_pretrained(run.export(tmp_path / "out")).chat_template
        is None
    )


def test_rope_settings_survive_in_transformers_4_and_5(train, tmp_path):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3 |= {"rope_theta": 5e5, "original_max_position_embeddings": 32}
    long = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    gemma = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    }
    changes = {
        "llama": {"rope_parameters": llama3},
        "qwen3": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        "phi3": {
            "rope_parameters": long | {"rope_theta": 5e5},
            "original_max_position_embeddings": 32,
        },
        "gemma3_text": {"rope_parameters": gemma},
    }
    expected = {}
    for family, change in changes.items():
        base = tiny.save_model(tmp_path / f"{family}-base", family, **change)
        run = train(family, model=base, method="full", learning_rate=1e-30, max_steps=1)
        folder = run.export(tmp_path / f"{family}-out")
        expected[folder] = tiny.logits_of(tiny.load_stock(base), 200)
        torch.testing.assert_close(tiny.logits_of(tiny.load_stock(folder), 200), expected[folder])

    if not TRANSFORMERS_4.is_dir():
        pytest.skip("transformers 4 is not installed; `make test` installs it")
    script = """
import sys, torch, transformers as t
from safetensors.torch import save_file
assert t.__version__.startswith("4.")
for folder in sys.argv[1:]:
    assert t.AutoTokenizer.from_pretrained(folder).chat_template
    model = t.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    save_file({"logits": model(torch.arange(5, 205)[None]).logits}, folder + ".logits")
"""
    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}
    subprocess.run([sys.executable, "-c", script, *expected], env=environment, check=True)
    for folder, logits in expected.items():
        found = load_file(f"{folder}.logits")["logits"]
        torch.testing.assert_close(found, logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "fault",
    [
        lambda tensors: dict(list(tensors.items())[1:]),
        lambda tensors: {key: w.half() for key, w in tensors.items()},
        lambda tensors: {key: w[1:] for key, w in tensors.items()},
        lambda tensors: {key: w / 0 for key, w in tensors.items()},
    ],
    ids=["a tensor left out", "another type", "another shape", "not finite"],
)
def test_a_faulty_export_fails_and_leaves_nothing(train, tmp_path, monkeypatch, fault):
    run = train()
    monkeypatch.setattr(stored, "save_file", lambda x, path, **_: save_file(fault(x), path))
    with pytest.raises(ExportError):
        run.export(tmp_path / "exports" / "model")
    assert main(["export", str(run.path), "-o", str(tmp_path / "exports" / "model")]) == 2
    assert not list((tmp_path / "exports").iterdir())


def test_only_an_earlier_export_is_replaced_and_only_when_asked(train, llama, tmp_path):
    run = train()
    folder = run.export(tmp_path / "out")
    assert json.loads((folder / "tunesmith-export.json").read_text())["base"] == str(llama)
    with pytest.raises(ExportError, match="--overwrite"):
        run.export(folder)
    run.export(folder, to="adapter", overwrite=True)
    assert not (folder / "model.safetensors").exists()
    (folder / "notes.txt").touch()
    for taken in (folder, llama, run.path):
        with pytest.raises(ExportError, match="no tunesmith export wrote"):
            run.export(taken, overwrite=True)


def test_an_export_never_replaces_its_own_base(train, llama, tmp_path):
    base = tunesmith.export(llama, tmp_path / "base")
    with pytest.raises(ExportError, match="is the adapter's base model"):
        train(model=base).export(base, overwrite=True)


def test_an_adapter_and_its_merge_are_the_trained_model_with_no_tunesmith_loaded(
    train, llama, tmp_path
):
    text = "It runs to the sea."
    run = train(rows=[{"text": text}], eval_data=[{"text": text}])
    script = """
import sys, peft, transformers as t
base, adapter, merged, text = sys.argv[1:]
load = t.AutoModelForCausalLM.from_pretrained
ids = t.AutoTokenizer.from_pretrained(merged).encode(text + "</s>", return_tensors="pt")
for model in (load(base), peft.PeftModel.from_pretrained(load(base), adapter), load(merged)):
    print(model(input_ids=ids, labels=ids).loss.item())
assert "tunesmith" not in sys.modules
"""
    folders = [run.export(tmp_path / to, to=to) for to in ("adapter", "hf")]
    command = [sys.executable, "-c", script, llama, *folders, text]
    losses = subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}).split()
    before, after = run.summary.eval_loss_before, run.summary.eval_loss_after
    assert list(map(float, losses)) == pytest.approx([before, after, after], rel=1e-5)
    assert after < before - 0.1


def test_the_tokenizer_splits_as_its_file_does_in_training_and_in_the_export(train, tmp_path):
    """GPT-2's class would rebuild the rules, and the file asks for cutting and padding."""
    base = tiny.save_model(tmp_path / "base")
    spec = json.loads((base / "tokenizer.json").read_text("utf-8"))
    spec["model"]["vocab"]["12"] = 340  # only the rule for digits keeps this merge from applying
    spec["model"]["merges"].insert(0, ["1", "2"])
    source = Tokenizer.from_str(json.dumps(spec))
    expected = source.encode(PROBE).ids
    source.enable_truncation(8)
    source.enable_padding(length=200)
    source.save(str(base / "tokenizer.json"))
    config = json.loads((base / "tokenizer_config.json").read_text())
    config["tokenizer_class"] = "GPT2Tokenizer"
    (base / "tokenizer_config.json").write_text(json.dumps(config))

    rows = [{"text": PROBE}]
    assert tunesmith.inspect(base, rows).examples[0].ids == [*expected, 1]
    folder = train(model=base, rows=rows, max_steps=1).export(tmp_path / "out")
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROBE).ids == expected
    assert transformers.AutoTokenizer.from_pretrained(folder).encode(PROBE) == expected


def test_an_adapter_for_a_tied_output_layer_is_never_merged_into_the_embeddings(llama, tmp_path):
    with pytest.warns(UserWarning, match="tie"):
        peft_adapter(llama, tmp_path / "adapter", target_modules=["lm_head", "q_proj"])
    with pytest.raises(ModelError, match="lm_head"):
        tunesmith.export(tmp_path / "adapter", tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_the_read_back_holds_one_model_at_a_time(train, tmp_path, monkeypatch):
    run, place, placed, alive = train(), Target.place, [], []

    def watched(*args):
        alive.append(sum(model() is not None for model in placed))
        placement = place(*args)
        placed.append(weakref.ref(placement.model))
        return placement

    monkeypatch.setattr(Target, "place", watched)
    gc.disable()
    try:
        run.export(tmp_path / "export")
    finally:
        gc.enable()
    assert alive == [0, 0]
