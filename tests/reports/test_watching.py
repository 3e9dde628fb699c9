"""Following a run: the live report, callbacks, and each tracker's real library, offline."""

import json
import time
from unittest.mock import Mock

import pytest

import tunesmith
from tunesmith.cli import main
from tunesmith.errors import ConfigError
from tunesmith.reports import run_page, trackers
from tunesmith.reports.trackers import CLIENTS
from tunesmith.runs.metrics import Tail, rows_through
from tunesmith.training.callbacks import CallbackError


def losses(run):
    return [(row["step"], row["loss"]) for row in rows_through(run.path, 99)]


def test_the_report_follows_the_run_from_its_first_step(train, tmp_path, page, monkeypatch):
    monkeypatch.setattr(run_page, "REFRESH_SECONDS", 1)

    def look(record):
        if record["step"] == 1:
            page.goto((tmp_path / "run/report.html").as_uri())
        elif record["step"] == 3:
            page.get_by_text("Step 3 of 4").wait_for()
            page.get_by_role("img", name="Loss").wait_for()

    train(callbacks=look)
    page.get_by_text("To repeat this run").wait_for()


def test_a_stopped_runs_report_says_how_to_go_on(stopped):
    report = stopped(2) / "report.html"
    assert "tunesmith resume" in report.read_text("utf-8")
    assert "refresh" not in report.read_text("utf-8")
    assert tunesmith.resume(report.parent).summary.verdict.status in report.read_text("utf-8")


def test_the_tail_gives_whole_rows_and_starts_again_after_a_rewind(tmp_path):
    tail = Tail()

    def after(text):
        (tmp_path / "metrics.jsonl").write_text(text)
        return [row["step"] for row in tail.new_rows(tmp_path)]

    assert after('{"step": 1}\n{"step": 2}\n{"st') == [1, 2]
    assert after('{"step": 1}\n{"step": 2}\n{"step": 3}\n') == [3]
    assert after('{"step": 1}\n') == [1]


def test_a_callback_gets_every_record_and_may_end_the_run(train):
    seen = []
    stop = [seen.append, lambda record: record["step"], lambda record: record["step"] == 3]
    run = train(max_steps=8, eval_every=2, eval_fraction=0.3, keep="last", callbacks=stop)
    assert seen[1:] == list(rows_through(run.path, 99))
    assert [record["step"] for record in seen if "eval_loss" in record] == [0, 2]
    assert (run.summary.steps, run.summary.stopped_early) == (3, True)
    assert run.summary.eval_loss_after not in (None, seen[2]["eval_loss"])
    assert "A callback stopped the run at step 3." in run.summary.verdict.reasons


def test_a_callback_that_raises_loses_no_step(train, tmp_path):
    with pytest.raises(CallbackError, match="step 2") as raised:
        train(callbacks=lambda record: 1 / (record["step"] - 2))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    seen = []
    run = tunesmith.resume(tmp_path / "run", callbacks=seen.append)
    assert [record["step"] for record in seen] == [3, 4]
    assert losses(run) == losses(train("whole"))
    with pytest.raises(ConfigError, match="cannot take a record"):
        train("other", callbacks=lambda: None)


@pytest.mark.slow
def test_a_callback_in_a_file_stops_every_worker(train, tmp_path):
    (tmp_path / "watch.py").write_text("def stop(record):\n    return record['step'] == 2\n")
    assert train(devices=2, callbacks=f"{tmp_path}/watch.py:stop").summary.steps == 2


def in_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    ids, config, steps, summary = set(), {}, [], {}
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at = file.read_bytes(), 7  # LevelDB's log, with a header; this is one block
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            record, at = Record.FromString(content[at + 7 : at + 7 + size]), at + 7 + size

            def values(items):
                return {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}

            ids |= {record.run.run_id} - {""}
            config |= values(record.config.update)
            summary |= values(record.summary.update)
            if "train/loss" in (row := values(record.history.item)):
                steps.append((record.history.step.num, row["train/loss"]))
    return len(ids), config["rank"], steps, summary["verdict"]


def in_mlflow(folder):
    import mlflow

    client = mlflow.MlflowClient()
    (run, *others) = client.search_runs([client.get_experiment_by_name("ferry").experiment_id])
    steps = [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "train/loss")]
    assert run.info.status == "FINISHED"
    return 1 + len(others), int(run.data.params["rank"]), steps, run.data.tags["verdict"]


def in_trackio(folder):
    from trackio.sqlite_storage import SQLiteStorage

    (name, *others) = SQLiteStorage.get_runs("ferry")
    rows, config = (
        SQLiteStorage.get_logs("ferry", name),
        SQLiteStorage.get_run_config("ferry", name),
    )
    steps = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    return 1 + len(others), config["rank"], steps, rows[-1]["verdict"]


def test_each_tracker_has_one_record_of_a_resumed_run(stopped, tmp_path, monkeypatch, capsys):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    folder = stopped(3, report_to=list(CLIENTS), project="ferry")
    capsys.readouterr()
    assert main(["resume", str(folder), "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)["verdict"]["status"]
    every = losses(tunesmith.resume(folder))
    assert len(every) > 3
    for read in (in_wandb, in_mlflow, in_trackio):
        assert read(tmp_path) == (1, 4, every, verdict), read.__name__
    import wandb

    wandb.teardown()


def test_a_tracker_that_fails_or_hangs_costs_only_a_warning(train, told, monkeypatch):
    monkeypatch.setitem(CLIENTS, "wandb", lambda *_: 1 / 0)
    monkeypatch.setitem(CLIENTS, "mlflow", lambda *_: time.sleep(3600))
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.5)
    assert train(report_to="wandb,mlflow").summary.steps == 4
    assert "wandb has failed" in told.text
    assert "mlflow does not answer" in told.text
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match="pip install trackio"):
        train("other", report_to="trackio")


def test_a_tracker_is_not_sent_the_system_prompt(train, monkeypatch):
    monkeypatch.setitem(CLIENTS, "wandb", client := Mock(return_value=Mock(record="record")))
    train(report_to="wandb", system="Our margin is thin.", max_steps=1)
    _, config, _ = client.call_args.args
    assert "'rank': 4" in str(config)
    assert "margin is thin" not in str(config)
