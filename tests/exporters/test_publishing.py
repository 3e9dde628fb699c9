"""What a card says of a run and of the engines, and what an upload keeps to itself."""

import json
import textwrap
from dataclasses import replace

import peft
import pytest
from tokenizers import Tokenizer

import tunesmith
from tests import families, tiny
from tests.exporters.test_export import peft_adapter
from tests.test_remote import hub  # noqa: F401
from tunesmith.data.tokenize.loading import PROBE
from tunesmith.errors import ExportError
from tunesmith.runs.folder import RunFolder


def card_of(folder):
    return (folder / "README.md").read_text()


@pytest.mark.parametrize("kind", ["adapter", "hf", "gguf"])
def test_an_upload_quotes_nothing_private(hub, llama, tmp_path, train, told, kind):  # noqa: F811
    rows = [{"patient_note": f"Case {n}", "coded": json.dumps({"hiv_status": n})} for n in range(8)]
    held_out = tiny.write_rows(tmp_path / "held.jsonl", rows[:2])
    run = train(
        rows=rows,
        eval_data=[f"acme_corp={held_out}"],
        prompt_column="patient_note",
        answer_column="coded",
        system="Codename Osprey.",
        samples=2,
        max_steps=1,
    )
    assert "field/hiv_status" in run.summary.metrics
    run.export("hf://someone/tuned", to=kind, check=False, allow_failed=True)
    files = hub["someone/tuned"]["files"]
    for private in (str(llama.parent), "hiv", "acme", "patient"):
        assert [name for name in files if private.encode() in files[name]] == []
    assert b"Held-out loss" in files["README.md"]
    assert b"Osprey" not in files["README.md"]
    assert "chat template holds the run's system prompt" in told.text


@pytest.mark.parametrize("status", ["worse", "diverged"])
def test_a_failed_run_or_its_export_takes_a_flag_to_upload(hub, train, tmp_path, status):  # noqa: F811
    run = train(max_steps=1)
    verdict = replace(run.summary.verdict, status=status)
    RunFolder(run.path).write_summary(replace(run.summary, verdict=verdict))
    local = run.export(tmp_path / "out", check=False)
    for target in (run, local):
        with pytest.raises(ExportError, match=f"(?s)`{status}`.*--allow-failed"):
            tunesmith.export(target, "hf://someone/tuned")
    assert not hub
    tunesmith.export(local, "hf://someone/tuned", check=False, allow_failed=True)
    assert f"Verdict: {status}." in hub["someone/tuned"]["files"]["README.md"].decode()


@pytest.mark.parametrize(("dtype", "needs_the_flag"), [("fp32", True), ("bf16", False)])
def test_the_card_keeps_vllm_from_rounding(llama, tmp_path, dtype, needs_the_flag):
    card = card_of(tunesmith.export(llama, tmp_path / "out", dtype=dtype, check=False))
    assert ("vLLM needs --dtype float32" in card) == needs_the_flag


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"r": 24}, "--enable-lora --max-lora-rank 32."),
        ({"use_dora": True}, "since this adapter has DoRA"),
        ({"trainable_token_indices": [5]}, "since this adapter has trained embeddings"),
    ],
)
def test_the_card_says_whether_vllm_takes_an_adapter(llama, tmp_path, options, advice):
    peft_adapter(llama, tmp_path / "adapter", **options)
    assert advice in card_of(tunesmith.export(tmp_path / "adapter", tmp_path / "out", to="adapter"))


def test_the_card_of_a_qlora_adapter_loads_the_model_that_was_judged(
    train, data, tmp_path, monkeypatch
):
    # On a CPU with bf16, bitsandbytes runs only layers whose width is a multiple of 64.
    base = families.save("llama", tmp_path / "base", intermediate_size=128)
    run = train(model=base, quantize="nf4", eval_data=data, precision="fp32", max_steps=1)
    card = card_of(run.export(tmp_path / "out", to="adapter"))
    monkeypatch.chdir(tmp_path)
    exec(textwrap.dedent(card.partition("## Running it")[2]).partition("print(")[0], names := {})
    unrounded = peft.PeftModel.from_pretrained(tiny.load_stock(base), tmp_path / "out")
    examples = tunesmith.inspect(base, data, limit=0).examples
    as_the_card_does, otherwise = (
        abs(tiny.stock_loss(model, examples).item() - run.summary.eval_loss_after)
        for model in (names["model"], unrounded)
    )
    assert as_the_card_does < min(0.002, otherwise / 5)


def test_the_card_s_code_splits_text_as_training_did(tmp_path, monkeypatch):
    base = tiny.save_model(tmp_path / "base", "qwen2")  # whose AutoTokenizer has rules of its own
    card = card_of(tunesmith.export(base, tmp_path / "out", check=False))
    assert "AutoTokenizer, which vLLM uses too" in card
    monkeypatch.chdir(tmp_path)
    exec(textwrap.dedent(card.partition("## Running it")[2]), names := {})
    found = names["tokenizer"].encode(PROBE, add_special_tokens=False)
    assert (
        found
        == Tokenizer.from_file(str(base / "tokenizer.json"))
        .encode(PROBE, add_special_tokens=False)
        .ids
    )
