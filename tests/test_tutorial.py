"""The commands and code of the tutorial and the guides, on tiny models and for a few steps."""

import io
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tunesmith
from tests import tiny
from tunesmith.cli import main

DOCS = Path(__file__).parents[1] / "docs"
BRIEF_FLAGS = {
    "train": ["--max-steps", "2", "--samples", "0"],
    "chat": ["--max-new-tokens", "4"],
    "compare": ["--samples", "1"],
}
SHORTER = {"1000000": "6000", "250": "10", "256": "96", "winogrande": "winogrande=dev.jsonl"}
SPEECH = "ROMEO:\nThe ferry waits upon the morning tide.\n\n"


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    shutil.copytree(DOCS.with_name("examples"), tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (DOCS / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page, replacements):
    """The arguments of each tunesmith command on a page, with some words replaced."""
    lines = [shlex.split(block) for block in blocks(page, "sh") if block.startswith("tunesmith ")]
    return [[replacements.get(word, word) for word in line[1:]] for line in lines]


def run_briefly(page, model):
    """Run a page's commands on `model`, with two steps for each training, and name them."""
    found = commands(page, {tiny.SMOL: str(model)})
    for words in found:
        assert main(words + BRIEF_FLAGS.get(words[0], [])) == 0
    return " ".join(words[0] for words in found)


def exec_briefly(code, model, names):
    """Run a page's Python on `model`, with two steps for each training."""
    code = code.replace(f'"{tiny.SMOL}"', repr(str(model)))
    exec(code.replace("output=", "max_steps=2, samples=0, output="), names)
    return names


def test_the_tutorial_works_from_the_command_line_and_from_python(llama, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Can I bring my dog?\n/exit\n"))
    assert run_briefly("start/tutorial.md", llama) == "inspect train chat export"
    assert "Verdict:" in capsys.readouterr().out

    names = exec_briefly("".join(blocks("start/tutorial.md", "python")), llama, {})
    assert names["run"].summary.steps == 2
    assert names["chat"][0]["generated_text"][-1]["role"] == "assistant"
    trained = tiny.logits_of(names["run"].model)
    for folder in ("my-model", "my-python-model"):
        torch.testing.assert_close(tiny.logits_of(tiny.load_stock(folder)), trained)


def test_the_custom_objective_guide_trains_with_its_own_losses(llama, tmp_path, monkeypatch):
    page = "guides/custom-objective.md"
    focal, training, ipo = blocks(page, "python")
    Path("focal.py").write_text(focal)
    monkeypatch.syspath_prepend(tmp_path)
    run = exec_briefly(training, llama, {})["run"]
    del sys.modules["focal"]
    assert run.summary.objective == "Focal"
    assert 0 < tiny.metrics_of(run)[0]["probability"] < 1
    assert "custom_objective: python:Focal(gamma=1.0)" in (run.path / "config.yaml").read_text()

    tunesmith.train(llama, "examples/ferry.jsonl", output="runs/first", max_steps=2, samples=0)
    assert run_briefly(page, llama) == "train compare"
    assert tunesmith.load("runs/file").summary.objective == "Focal"

    pairs = [{"prompt": f"What is {n}?", "chosen": "sea", "rejected": "moon"} for n in range(8)]
    tiny.write_rows(Path("pairs.jsonl"), pairs)
    run = exec_briefly(ipo, llama, {})["run"]
    # The model starts as its own reference, so each pair's loss is (0 - 1 / (2 * 0.5)) ** 2.
    assert tiny.metrics_of(run)[0]["loss"] == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_the_pretraining_guide_goes_from_text_to_a_model_that_writes_it(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    Path("shakespeare.txt").write_text("".join(f"{SPEECH}{n % 7}\n" for n in range(300)))
    row = {"sentence": "The ferry _ waits.", "option1": "A", "option2": "B", "answer": "1"}
    tiny.write_rows(Path("dev.jsonl"), [row, row | {"answer": "2"}])

    found = commands("guides/pretraining.md", SHORTER)
    assert " ".join(words[0] for words in found) == "prepare inspect train evaluate export"
    for words in found:
        assert main(words) == 0
    assert re.search(r"winogrande +acc +0.5000 ± 0.5000", capsys.readouterr().out)
    first, *_, last = EventAccumulator("runs/bard/tensorboard").Reload().Scalars("eval/loss")
    assert last.value < first.value / 4

    (code,) = blocks("guides/pretraining.md", "python")
    exec(code.replace("do_sample=True", "do_sample=False"), {})
    assert capsys.readouterr().out.startswith(SPEECH)
