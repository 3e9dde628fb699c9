"""Importing torch takes seconds, so what does not need it answers without it."""

import json
import subprocess
import sys

import pytest

# A fresh process runs the cases in turn, and says of each whether torch was imported by its end.
FROM_THE_COMMAND_LINE = """
import contextlib, io, json, sys
from tunesmith.cli import main
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = main(line.split())
    print(json.dumps([status, said.getvalue(), "torch" in sys.modules]))
"""
FROM_PYTHON = """
import json, sys, tunesmith
for call in sys.argv[1:]:
    try:
        eval(f"tunesmith.{call}")
    except tunesmith.TunesmithError as error:
        print(json.dumps([2, str(error), "torch" in sys.modules]))
"""
LINES = {
    "train m data.jsonl --lr abc": "abc",
    "train m data.jsonl --epochs -1": "epochs",
    "train m data.jsonl --epoks 1": "epoks",
    "train m data.jsonl --method full --dropout 0.1": "belong to LoRA",
    "train m data.jsonl --dora --quantize int8": "DoRA",
    "train m data.jsonl --objective grpo": "A reward is needed",
    "train m data.jsonl --weights 1 2": "2 weights for 1 DATA",
    "train m data.jsonl --config bad.yaml": "epoks",
    "train m data.jsonl --config absent.yaml": "absent.yaml",
    "train m absent.jsonl": "absent.jsonl",
    "train m data.jsonl --eval-data absent.jsonl": "absent.jsonl",
    "train m data.jsonl --precision int16 --matmul torch": "Leave --matmul out",
    "train m data.jsonl -o bad.yaml": "is a file",
    "train m data.jsonl --chat-template absent.jinja": "absent.jinja",
    "train m data.jsonl --questions absent.jsonl": "absent.jsonl",
    **{
        f"train m data.jsonl --{option} absent.py:f": f"path in --{option}"
        for option in ("metric", "reward", "callbacks", "objective")
    },
    "evaluate m --data data.jsonl --metric absent.py:f": "absent.py",
    "predict m data.jsonl -o out.exe": "cannot be written",
    "plan m --hardware h1000": "Unknown hardware",
    "plan llama-10m --method lora": "from scratch",
    "plan m absent.jsonl": "absent.jsonl",
    "teach m absent.md": "absent.md",
    "teach llama-10m data.jsonl": "pretrained",
    "resume absent": "absent",
    "inspect m data.jsonl --limit -1": "limit",
    "inspect m absent.jsonl": "absent.jsonl",
    "prepare m absent.jsonl -o tokens": "absent.jsonl",
    "evaluate m": "nothing to evaluate",
    "evaluate m --data absent.jsonl": "absent.jsonl",
    "compare m n --data absent.jsonl": "absent.jsonl",
    "generate m": "needs a PROMPT",
    "generate m hello --temperature -1": "temperature",
    "chat m --temperature -1": "temperature",
    "predict m absent.jsonl -o out.jsonl": "absent.jsonl",
    "serve m --port -1": "port",
    "export m -o out --quantize q8_0": "Only GGUF",
    "import-config absent.yaml -o out.yaml": "absent.yaml",
}
CALLS = {
    "train('m', 'data.jsonl', learning_rate='abc')": "abc",
    "train('m', 'absent.jsonl')": "absent.jsonl",
    "train(config='bad.yaml')": "epoks",
    "export('m', 'out', epoks=1)": "epoks",
    **{f"{name}('m', epoks=1)": "epoks" for name in ("plan", "resume", "load", "chat", "serve")},
    **{
        f"{name}('m', 'data.jsonl', epoks=1)": "epoks"
        for name in ("train", "teach", "inspect", "evaluate", "compare", "generate", "predict")
    },
}


def fresh(script, *arguments, folder):
    """The JSON lines that a new process prints."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("script", "cases"), [(FROM_THE_COMMAND_LINE, LINES), (FROM_PYTHON, CALLS)], ids=["cli", "api"]
)
def test_a_mistaken_option_is_refused_without_torch(script, cases, data):
    data.with_name("bad.yaml").write_text("epoks: 1\n")
    results = fresh(script, *cases, folder=data.parent)
    for (case, expected), (status, said, has_torch) in zip(cases.items(), results, strict=True):
        assert (status, expected in said, has_torch) == (2, True, False), f"{case}: {said}"
