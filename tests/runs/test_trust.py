"""A config or a run folder runs code, or sends data away, only if the user has asked for it."""

import json
import os
import shlex
import shutil

import pytest
import yaml

import tunesmith
from tests import tiny
from tunesmith import storage
from tunesmith.cli import main
from tunesmith.config import Settings
from tunesmith.errors import ConfigError
from tunesmith.evaluation.record import NextSteps, RunRecord
from tunesmith.runs import trust
from tunesmith.runs.folder import RunFolder

NOWHERE = "http://127.0.0.1:9/v1"  # which no test may reach
ACTING = {
    "metric": "python:own.py:score",
    "callbacks": ["own.py:watch"],
    "reward": ["exact_match", "own.py:reward"],
    "task_folder": "tasks",
    "run_code": True,
    "teacher": NOWHERE.upper(),
    "report_to": ["wandb"],
    "ray": "127.0.0.1:9",
    "output": "memory://bucket/run",
    "fetch_images": True,
    "keep_secrets": True,
    "data_root": "/",
}


@pytest.fixture
def code(tmp_path):
    """A file with a metric, which leaves a mark beside itself when it is run."""
    (path := tmp_path / "own.py").write_text(
        "open(__file__ + '.ran', 'w').close()\ndef score(reply, answer): return 1.0\n"
    )
    return path


def has_run(code):
    code.write_text(code.read_text() + "\n")  # a process runs each version of a file only once
    mark = code.with_name("own.py.ran")
    was_there = mark.exists()
    mark.unlink(missing_ok=True)
    return was_there


def as_another_user():
    """Another user has the whole of the run's folder, and not the maker's cache."""
    shutil.rmtree(storage.cache_folder() / "own-runs")


@pytest.fixture
def config(llama, data, tmp_path):
    def write(**values):
        usual = {"model": str(llama), "data": [str(data)], "max_steps": 1, "samples": 0}
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(usual | values))
        return path

    return write


@pytest.mark.parametrize("name", ACTING)
def test_a_config_cannot_act_for_the_user(config, llama, data, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path, refusal = config(**{name: ACTING[name]}), rf"(?s)\n  {name}: .*--trust-config"
    with pytest.raises(ConfigError, match=refusal):
        tunesmith.train(config=path)
    with pytest.raises(ConfigError, match=refusal):
        tunesmith.train(path)
    with pytest.raises(ConfigError, match=refusal):
        tunesmith.teach(llama, data, config=path)
    assert {*tmp_path.iterdir()} == {path, data}


def test_a_config_cannot_trust_itself(config):
    with pytest.raises(ConfigError, match="unknown option 'trust_config'"):
        tunesmith.train(config=config(trust_config=True))


def test_commands_that_only_read_data_mind_only_what_acts_on_reading(config, data, code, tmp_path):
    assert main(["plan", "--config", str(config(metric=f"{code}:score", teacher=NOWHERE))]) == 0
    assert not has_run(code)
    path = str(config(fetch_images=True))
    for words in (
        ["plan", path],
        ["inspect", path, str(data)],
        ["prepare", path, str(data), "-o", str(tmp_path / "tokens")],
    ):
        assert (main(words), main([*words, "--trust-config"])) == (2, 0)


def test_the_flag_or_the_command_line_names_the_code(config, code, tmp_path):
    path = config(metric=f"{code}:score")
    words = ["train", "--config", str(path), "--overwrite", "-o", str(tmp_path / "run")]
    assert (main([*words, "--metric", "loss"]), has_run(code)) == (0, False)
    assert (main([*words, "--trust-config"]), has_run(code)) == (0, True)
    assert "trust" not in yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (main(words), has_run(code)) == (2, False)


def test_ones_own_run_needs_no_flag_wherever_it_is_moved(train, llama, code, tmp_path):
    moved = shutil.move(train(metric=f"{code}:score", max_steps=1).path, tmp_path / "moved")
    folder = RunFolder(moved)
    steps = NextSteps(
        RunRecord.read(folder, folder.read_summary(), None, 0.01, tiny.chat_of(llama))
    )
    for command in (steps.lower_rate(), steps.train_longer()):
        has_run(code)
        words = shlex.split(command.replace(os.sep, "/"))  # which would drop Windows' backslashes
        assert (main(words[1:]), has_run(code)) == (0, True)


def test_another_users_run_is_not_judged_lengthened_or_repeated(train, code, tmp_path):
    run = train(metric=f"{code}:score", max_steps=1).path
    as_another_user()
    (run / "report.html").unlink()
    has_run(code)
    assert main(["resume", str(run)]) == 2
    assert main(["resume", str(run), "--max-steps", "2"]) == 2
    assert main(["train", "--config", str(run / "config.yaml"), "-o", str(tmp_path / "new")]) == 2
    shutil.copy(run / "config.yaml", run / "request.yaml")
    assert (main(["resume", str(run)]), has_run(code)) == (2, False)
    (run / "request.yaml").unlink()
    assert (main(["resume", str(run), "--trust-config"]), has_run(code)) == (0, True)
    assert main(["resume", str(run)]) == 2


@pytest.mark.parametrize("change", [{"teacher": NOWHERE}, {"data": ["other.jsonl"]}])
def test_ones_own_run_is_not_trusted_with_what_was_put_into_it_later(train, code, change):
    folder = RunFolder(train(metric=f"{code}:score", max_steps=1).path)
    folder.config.write_text(json.dumps(yaml.safe_load(folder.config.read_text()) | change))
    with pytest.raises(ConfigError, match="--trust-config"):
        tunesmith.resume(folder.path, max_steps=2)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no user ids")
def test_a_shared_cache_vouches_for_no_one_else(tmp_path, monkeypatch):
    settings, config = Settings.parse({"run_code": True}), tmp_path / "config.yaml"
    (tmp_path / ".tunesmith-run").write_text("an id")
    trust.record_own(tmp_path, settings)
    trust.check_config(config, settings.flat(), ())
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    with pytest.raises(ConfigError, match="--trust-config"):
        trust.check_config(config, settings.flat(), ())


def test_a_run_needs_its_proof_where_there_are_no_user_ids(tmp_path, monkeypatch):
    settings, config = Settings.parse({"run_code": True}), tmp_path / "config.yaml"
    (tmp_path / ".tunesmith-run").write_text("an id from elsewhere")
    monkeypatch.delattr(os, "getuid", raising=False)
    with pytest.raises(ConfigError, match="--trust-config"):
        trust.check_config(config, settings.flat(), ())
    trust.record_own(tmp_path, settings)
    trust.check_config(config, settings.flat(), ())


def test_another_users_run_writes_through_no_link(train, tmp_path):
    run = train(max_steps=1).path
    as_another_user()
    (notes := tmp_path / "notes.txt").write_text("mine")
    (run / "run.log").unlink()
    tiny.link(run / "run.log", notes)
    with pytest.raises(ConfigError, match="is a link to"):
        tunesmith.resume(run, max_steps=2)
    assert notes.read_text() == "mine"
    assert tunesmith.resume(run, max_steps=2, trust_config=True).summary.steps == 2
