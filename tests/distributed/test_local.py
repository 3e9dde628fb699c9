"""Real worker processes on gloo, against one process that trains alone."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import tunesmith
import tunesmith.cli
from tests import tiny
from tests.servers import free_port, isolated
from tunesmith.errors import ConfigError, TrainingError

OPTIONS = {"max_steps": 6, "eval_every": 3, "eval_fraction": 0.1, "pack_tokens": 70}
FLAGS = ["--device", "cpu", "--batch-size", "4", "--samples", "0", "--learning-rate", "0.01"]
LONG = ["--max-steps", "120", "--checkpoint-every", "5", "--method", "full", "--eval-every", "0"]


def assert_same_result(alone, together, tolerance=1e-4):
    tiny.assert_close_runs(alone, together, tolerance)
    answers = [json.loads((run / "answers.json").read_text()) for run in (alone, together)]
    assert answers[0] == answers[1]


def wait_for_step(folder, step, process):
    path, deadline = folder / "metrics.jsonl", time.monotonic() + 180
    while not (path.exists() and path.read_bytes().count(b"\n") >= step):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("devices", "family", "options"),
    [
        (2, "llama", {"dropout": 0.1}),
        pytest.param(3, "gemma2", {"method": "full", "weight_decay": 0.1}, marks=pytest.mark.slow),
        (3, "llama", {"method": "full", "shard": True, "recompute_layers": 1, "tile_tokens": 16}),
        pytest.param(2, "mixtral", {"method": "full", "shard": True}, marks=pytest.mark.slow),
        pytest.param(2, "gpt2", {"shard": True, "path": "plain"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_result_does_not_depend_on_the_workers(train, tmp_path, devices, family, options):
    """An epoch ends on a step of one row, and two are held out: fewer than three workers."""
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.questions(23))
    model = tiny.save_model(tmp_path / family, family)
    usual = OPTIONS | {"model": model, "rows": rows, "samples": 2}
    alone = train("alone", **usual | options | {"shard": None})
    together = train("together", devices=devices, **usual | options)
    assert_same_result(alone.path, together.path)
    assert f"{devices} workers" in (together.path / "run.log").read_text()
    share = together.summary.state_bytes / alone.summary.state_bytes
    if options.get("method") == "full":
        assert share == pytest.approx(1 / devices if options.get("shard") else 1, abs=0.03)
    assert together.summary.eval_loss_after < together.summary.eval_loss_before


def test_what_sharded_workers_wrote_is_a_stock_model_and_one_process_resumes_it(train, tmp_path):
    options = OPTIONS | {"model": tiny.save_model(tmp_path / "mixtral", "mixtral")}
    options |= {"method": "full", "checkpoint_every": 3, "rows": tiny.questions(23)}
    alone, together = train("alone", **options), train(devices=2, shard=True, **options)
    assert_same_result(alone.path, together.path)
    halfway = [run.path / "checkpoints/step-3/model" for run in (alone, together)]
    assert len(list(halfway[1].glob("*.safetensors"))) > 2
    logits = [tiny.logits_of(tiny.load_stock(folder)) for folder in halfway]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)

    (together.path / "summary.json").unlink()
    for name in ("model", "checkpoints/step-6"):
        shutil.rmtree(together.path / name)
    tunesmith.resume(together.path, devices=1)
    assert "Resuming after step 3" in (together.path / "run.log").read_text()
    assert_same_result(alone.path, together.path)


def test_sharded_narrow_weights_and_anchors_match_one_worker(train, tmp_path):
    rows = [row | {"anchor": n % 5 == 0} for n, row in enumerate(tiny.questions(22))]
    usual = OPTIONS | {"rows": rows, "precision": "fp32", "narrow_weights": True}
    usual["model"] = tiny.save_model(tmp_path / "narrow", dtype=torch.bfloat16)
    together = train("together", devices=2, shard=True, **usual)
    assert_same_result(train("alone", **usual).path, together.path)
    merged = tiny.load_stock(together.export(tmp_path / "merged", dtype="fp32"))
    assert not tiny.logits_of(merged).allclose(tiny.logits_of(tiny.load_stock(usual["model"])))


@pytest.mark.slow
def test_a_run_that_is_stopped_and_killed_goes_on_with_other_counts(llama, data, tmp_path):
    def command(*arguments):
        return subprocess.Popen(
            [sys.executable, "-m", "tunesmith", *map(str, arguments)],
            stderr=subprocess.PIPE,
            text=True,
        )

    whole, folder = tmp_path / "whole", tmp_path / "moved"
    assert (
        tunesmith.cli.main(["train", str(llama), str(data), "-o", str(whole), *FLAGS, *LONG]) == 0
    )

    first = command("train", llama, data, "-o", folder, *FLAGS, *LONG, "--devices", 2, "--shard")
    wait_for_step(folder, 7, first)
    first.send_signal(signal.SIGINT)
    assert "Stopped and saved after step" in first.communicate()[1]

    second = command("resume", folder, "--devices", 3)
    wait_for_step(folder, len(tiny.metrics_of(folder)) + 12, second)
    workers = psutil.Process(second.pid).children()
    assert len(workers) == 3
    workers[1].kill()
    assert "A worker was ended by SIGKILL" in second.communicate()[1]
    assert not any(worker.is_running() for worker in workers)

    assert not (folder / "summary.json").exists()
    tunesmith.resume(folder, devices=1)
    tiny.assert_close_runs(whole, folder, 5e-3)


def test_torchrun_gives_one_result_and_one_report(train, llama, data, tmp_path):
    where = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [sys.executable, "-m", "torch.distributed.run", *where, "-m", "tunesmith", "train"]
    flags = [*FLAGS[:2], *FLAGS[4:], "--per-device-batch-size", 2, "--rank", 4, "--max-steps", 4]
    flags += ["--preserve", 0, "--eval-fraction", 0.1]
    done = subprocess.run(
        isolated([*command, llama, data, "-o", tmp_path / "torchrun", *flags, "--json"]),
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 4
    assert done.stderr.count("Held-out loss before") == 1
    assert_same_result(train(eval_fraction=0.1).path, tmp_path / "torchrun")


def test_a_workers_error_is_raised_here_as_itself(train):
    with pytest.raises(TrainingError, match="lower --learning-rate"):
        train(devices=2, method="full", learning_rate=1e30, max_steps=12, max_grad_norm=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": True}, "Add --devices"),
        ({"devices": 2, "shard": True, "quantize": "nf4"}, "FSDP cannot shard"),
        ({"devices": 2, "per_device_batch_size": 3}, "batch of 6, and batch_size is 4"),
    ],
)
def test_what_cannot_go_together_is_refused_at_once(train, tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        train(**options)
    assert not (tmp_path / "run").exists()
