"""`predict` on real worker processes, against one process that answers alone."""

import json
import subprocess
import sys
import time

import psutil
import pytest

import tunesmith
from tests import tiny
from tests.distributed.test_ray import play
from tests.vision import vlms
from tests.vision.conftest import smolvlm  # noqa: F401
from tunesmith.backends import HOST
from tunesmith.errors import ConfigError, FitError, RunError
from tunesmith.prediction.journal import Journal

EXACT = {"device": "cpu", "precision": "fp32"}
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 6}
SAMPLED = {"temperature": 1.0, "seed": 3, "max_new_tokens": 40, "schema": json.dumps(SCHEMA)}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", tiny.questions(600))


@pytest.fixture(scope="module")
def alone(llama, rows):
    tunesmith.predict(llama, rows, rows.with_name("alone.jsonl"), **SAMPLED, **EXACT)
    return rows.with_name("alone.jsonl").read_text()


def test_a_killed_job_leaves_no_worker_and_goes_on_with_any_number(llama, rows, alone, tmp_path):
    out, options = tmp_path / "out.jsonl", SAMPLED | EXACT
    program = f"""
import sys, time, tunesmith
from tunesmith.prediction.journal import Journal
commit = Journal.commit
def commit_and_wait(journal):
    commit(journal)
    if len(journal) > 20:
        print(len(journal), flush=True)
        time.sleep(600)
Journal.commit = commit_and_wait
tunesmith.predict(*sys.argv[1:], devices=2, **{options})
"""
    command = [sys.executable, "-c", program, llama, rows, out]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        done = int(process.stdout.readline())
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert len(workers) == 2
    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert done < 600
    assert tunesmith.predict(llama, rows, out, **options).resumed == done
    assert out.read_text() == alone


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_killed_worker_is_reported_and_loses_nothing(llama, rows, alone, tmp_path, monkeypatch):
    out, add, others = tmp_path / "out.jsonl", Journal.add, psutil.Process().children()

    def add_and_kill(journal, *arguments):
        add(journal, *arguments)
        if len(journal) == 1:
            for worker in set(psutil.Process().children()) - set(others):
                worker.kill()

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", add_and_kill)
        with pytest.raises(RunError, match="A worker has ended early"):
            tunesmith.predict(llama, rows, out, devices=2, **SAMPLED, **EXACT)
    assert tunesmith.predict(llama, rows, out, devices=3, **SAMPLED, **EXACT).resumed
    assert out.read_text() == alone


@pytest.mark.slow
def test_images_and_labels_reach_the_workers(smolvlm, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tunesmith.prediction.job._ROWS_WITH_IMAGES", 2)  # so more than one each
    rows = [{"image": vlms.picture(number), "question": "What?"} for number in range(5)]
    model, labels = tunesmith.load(smolvlm, **EXACT), ["sea", "song"]
    one, two = (
        [row["prediction_probability"] for row in model.predict(rows, labels=labels, devices=n)]
        for n in (1, 2)
    )
    assert len(set(one)) > 1
    assert two == pytest.approx(one, rel=1e-4)


@pytest.mark.slow
def test_a_worker_s_refusal_reaches_the_user(llama, rows):
    with pytest.raises(FitError, match="--memory"):
        tunesmith.predict(llama, rows, devices=2, memory="2MiB", **EXACT)


def test_more_workers_than_devices_are_refused(llama, rows, monkeypatch):
    monkeypatch.setattr(HOST, "count", lambda: 1)
    with pytest.raises(ConfigError, match="Use --devices 1"):
        tunesmith.predict(llama, rows, devices=2, **EXACT)


@pytest.mark.parametrize("kill", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ray_gives_the_same_rows(llama, rows, alone, tmp_path, kill):
    options = SAMPLED | EXACT | {"kill": kill}
    done = play("predicting", llama, rows, tmp_path / "out.jsonl", options)
    assert ("Ray has lost a worker" in done.stderr) == kill
    assert (tmp_path / "out.jsonl").read_text() == alone
