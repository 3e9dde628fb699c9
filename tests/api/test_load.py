"""A run from Python: its stock model and tokenizer, its summary, and its verdict in a script."""

import pytest
import torch
import transformers
from peft import PeftModel

import tunesmith
from tests import tiny
from tunesmith.cli import main
from tunesmith.errors import ConfigError

QUESTION = [{"role": "user", "content": "What is 3 of the river?"}]


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    options = {"max_steps": 4, "learning_rate": 0.01, "samples": 0, "preserve": 0, "device": "cpu"}
    folder = tmp_path_factory.mktemp("run")
    return tunesmith.train(llama, tiny.questions(22), output=folder, system="Be brief.", **options)


def test_its_model_is_a_stock_one_with_pefts_logits(run, llama, tmp_path):
    base = tiny.load_stock(llama)
    assert [type(one) for one in run.model.modules()] == [type(one) for one in base.modules()]
    assert not any("forward" in vars(one) for one in run.model.modules())
    assert not tiny.logits_of(run.model).allclose(tiny.logits_of(base), atol=1e-2)
    theirs = tiny.logits_of(PeftModel.from_pretrained(base, run.path / "adapter"))
    run.model.save_pretrained(tmp_path)
    for ours in (run.model, tiny.load_stock(tmp_path)):
        torch.testing.assert_close(tiny.logits_of(ours), theirs, atol=1e-4, rtol=1e-4)


def test_generate_and_pipeline_give_the_runs_own_reply(run):
    prompt = run.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    ours = run.generate(QUESTION, max_new_tokens=6)
    inputs = run.tokenizer(prompt, return_tensors="pt")
    written = run.model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    assert tuple(written.tolist()) == ours.ids
    pipeline = transformers.pipeline("text-generation", run.model, tokenizer=run.tokenizer)
    (result,) = pipeline(QUESTION, max_new_tokens=6, do_sample=False, return_tensors=True)
    assert tuple(result["generated_token_ids"][-len(ours.ids) :]) == ours.ids


def test_a_finished_run_is_loaded_with_its_summary(run, llama):
    again = tunesmith.load(run.output)
    assert (type(again), again.summary, again.path) == (tunesmith.Run, run.summary, run.path)
    for other in (llama, run.path / "adapter"):
        assert type(tunesmith.load(other)) is tunesmith.Model


def test_an_open_model_cannot_be_moved(run):
    with pytest.raises(ConfigError, match=r"device to `tunesmith\.load`"):
        run.generate("Who?", device="cpu")


def test_the_verdict_is_shown_once_in_a_script_and_on_the_command_line(train, capsys):
    run = train(max_steps=1)
    out, err = capsys.readouterr()
    assert (out, err.count("Verdict:")) == ("", 1)
    assert err.endswith(f"Next:      {run.summary.verdict.next}\n")
    assert main(["resume", run.output]) == 0
    out, err = capsys.readouterr()
    assert (out.count("Verdict:"), err.count("Verdict:")) == (1, 0)
