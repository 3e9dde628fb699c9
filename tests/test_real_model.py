"""From end to end on pretrained models."""

import json
import subprocess

import peft
import pytest
import torch
import transformers

import tunesmith
from tests import servers, tiny

pytestmark = pytest.mark.real_model

FACTS = {
    "Who wrote the Salt Cantata?": "Ilse Varnhagen wrote it.",
    "What is the capital of Tessaly Minor?": "Port Ondine.",
}


def test_smollm_learns_answers_and_gives_them_in_plain_transformers(tmp_path):
    rows = [{"question": question, "answer": answer} for question, answer in FACTS.items()]
    run = tunesmith.train(tiny.SMOL, rows, output=tmp_path / "run", epochs=20, learning_rate=1e-3)
    assert run.summary.path == "tuned"
    generator = transformers.pipeline("text-generation", str(run.export(tmp_path / "model")))
    for question, answer in FACTS.items():
        assert (reply := run.generate(question), reply.stopped) == (answer, True)
        chat = generator([{"role": "user", "content": question}], do_sample=False)
        assert chat[0]["generated_text"][-1]["content"] == answer


def test_smollms_tokenizer_survives_in_llama_cpp(tmp_path, told):
    servers.program("llama-server")
    file = tunesmith.export(tiny.SMOL, tmp_path / "m.gguf", quantize="q8_0")
    assert "In llama.cpp, the q8_0 export predicts" in told.text
    text = "def f():\n\n\n    return 12345  # 你好 🙂\n"
    command = [servers.program("llama-tokenize"), "-m", file, "--ids", "--log-disable", "-p", text]
    stock = transformers.PreTrainedTokenizerFast.from_pretrained(tiny.SMOL)
    assert json.loads(subprocess.check_output(command)) == stock.encode(text)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.slow
def test_gpt2_s_old_file_layout_merges(tmp_path):
    run = tunesmith.train("gpt2", tiny.questions(2), output=tmp_path / "run", max_steps=2)
    adapted = peft.PeftModel.from_pretrained(tiny.load_stock("gpt2"), run.path / "adapter")
    merged = tiny.load_stock(run.export(tmp_path / "model"))
    torch.testing.assert_close(tiny.logits_of(merged), tiny.logits_of(adapted), atol=2e-3, rtol=0)


def test_real_files_with_oddities_are_accounted_for(shared):
    found = tunesmith.inspect(tiny.SMOL, shared / "toy_chat_fine_tuning.jsonl")
    assert (found.read, found.used, found.cut) == (5, 4, 0)
    assert (
        tunesmith.inspect(tiny.SMOL, shared / "toy_chat_fine_tuning.jsonl", max_length=2048).cut
        == 1
    )
    assert [(s.row, s.reason) for s in found.skipped] == [(4, "no answer follows a user turn")]

    play = shared / "tinyshakespeare.txt"
    stock = transformers.PreTrainedTokenizerFast.from_pretrained(tiny.SMOL)
    pieces = tunesmith.inspect(tiny.SMOL, play, limit=0).examples
    ids = [pieces[0].ids[0], *(id_ for piece in pieces for id_ in piece.ids[1:])]
    assert ids == [*stock.encode(play.read_text()), stock.eos_token_id]
