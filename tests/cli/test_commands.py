import subprocess
import sys

import pytest
import yaml

from tests import tiny
from tunesmith.cli.flags import flag_fields


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from tunesmith.cli import main; main(['train', '--help-all']);"
        "assert not {'torch', 'transformers', 'numpy'} & set(sys.modules)"
    )
    out = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert all(f"--{name.replace('_', '-')}" in out.stdout for name in flag_fields("train"))


def test_each_command_gives_one_json_object(as_json, llama, data, tmp_path):
    run = tmp_path / "run"
    seen = as_json("inspect", llama, data, "--limit", 0)
    assert (seen["read"], seen["used"], seen["skipped"], len(seen["examples"])) == (22, 22, [], 22)
    trained = as_json("train", llama, data, "-o", run, "--epochs", 1, "--eval-data", data)
    assert trained["tokens"] == sum(len(example["ids"]) for example in seen["examples"])
    assert trained["train_seconds"] > 0
    assert trained["peak_memory_bytes"] > 2**27
    assert as_json("resume", run) == trained
    assert as_json("evaluate", run, "--data", data)["loss"] == pytest.approx(
        trained["eval_loss_after"]
    )
    assert "model.safetensors" in as_json("export", run, "-o", tmp_path / "out")["files"]
    replies = [
        as_json("generate", x, "Who?", "--max-new-tokens", 4) for x in (run, tmp_path / "out")
    ]
    assert replies[0] == replies[1]
    assert replies[0].keys() == {"text", "stopped"}


def test_a_stray_argument_is_answered_with_the_usage(command):
    status, _, told = command("evaluate", "runs/first", "test.jsonl")
    assert status == 2
    assert "tunesmith evaluate TARGET [--data FILE...]" in told


def test_what_a_metric_prints_stays_out_of_the_json(as_json, llama, data, tmp_path):
    (file := tmp_path / "loud.py").write_text("def score(reply, answer): return print(reply) or 1")
    found = as_json("evaluate", llama, "--data", data, "--metric", f"{file}:score", "--samples", 2)
    assert found["metrics"] == {"score": 1}


def test_only_flags_that_were_typed_beat_the_file(as_json, llama, data, tmp_path):
    values = {"model": str(llama), "data": str(data), "rank": 2, "alpha": 3, "max_steps": 1}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(values))
    flags = ["--rank", 16, "--no-shuffle", "--target-modules", "q_proj", "v_proj"]
    as_json("train", "--config", tmp_path / "c.yaml", *flags, "-o", tmp_path / "run")
    saved = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    expected = {"rank": 16, "alpha": 3, "shuffle": False, "target_modules": ["q_proj", "v_proj"]}
    assert {name: saved[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{model} nowhere.jsonl", "nowhere.jsonl: no such file"),
        ("{model} {broken}", "broken.jsonl, row 2: not valid JSON"),
        ("{model}", "No data"),
        ("{data} {data}", "is a file, not a model"),
        ("{model} {data} --lerning-rate 1", "--learning-rate"),
        ("{model} {data} --rank many", "--rank"),
        ("{model} {data} --rank 0", "rank cannot be 0"),
        ("{model} {data} --method dora", "--method"),
        ("{model} {data} --config nowhere.yaml", "nowhere.yaml"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(
    command, llama, data, tmp_path, arguments, message
):
    broken = tmp_path / "broken.jsonl"
    broken.write_text('{"text": "the sea"}\n{"text": "the\n')
    words = arguments.format(model=llama, data=data, broken=broken).split()
    status, out, err = command("train", *words, "-o", tmp_path / "run")
    assert (status, out, err.count("Error:")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "run").exists()


def test_inspect_marks_trained_tokens_and_shows_data_as_text(command, llama, tmp_path, monkeypatch):
    rows = [{"question": "[bold]\x1b[2J", "answer": "Sea"}, {"question": "?", "answer": ""}]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    _, out, _ = command("inspect", llama, data)
    assert "user\n[bold]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦Sea<|im_end|>⟧" in out
    assert "2 read, 1 used, 0 cut, 1 skipped" in out
    assert "row 2: the answer is empty" in out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, out, _ = command("inspect", llama, data)
    assert "\x1b[30;42m" in out
    assert "\x1b[2J" not in out
