"""The tutorial's own commands, on a short text and for a few steps."""

import re
import shlex
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import tiny
from tunesmith.cli import main

PAGE = (Path(__file__).parents[1] / "docs/guides/pretraining.md").read_text("utf-8")
SHORTER = {"1000000": "6000", "250": "10", "256": "96", "winogrande": "winogrande=dev.jsonl"}
SPEECH = "ROMEO:\nThe ferry waits upon the morning tide.\n\n"


@pytest.mark.slow
def test_the_tutorial_goes_from_text_to_a_model_that_writes_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    Path("shakespeare.txt").write_text("".join(f"{SPEECH}{n % 7}\n" for n in range(300)))
    row = {"sentence": "The ferry _ waits.", "option1": "A", "option2": "B", "answer": "1"}
    tiny.write_rows(Path("dev.jsonl"), [row, row | {"answer": "2"}])

    commands = re.findall(r"```sh\ntunesmith (.*)\n```", PAGE)
    assert " ".join(line.split()[0] for line in commands) == "prepare inspect train evaluate export"
    for line in commands:
        assert main([SHORTER.get(word, word) for word in shlex.split(line)]) == 0
    assert re.search(r"winogrande +acc +0.5000 ± 0.5000", capsys.readouterr().out)
    first, *_, last = EventAccumulator("runs/bard/tensorboard").Reload().Scalars("eval/loss")
    assert last.value < first.value / 4

    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(code.replace("do_sample=True", "do_sample=False"), {})
    assert capsys.readouterr().out.startswith(SPEECH)
