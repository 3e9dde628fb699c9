import ipaddress
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

import tunesmith
from tests import tiny
from tests.servers import isolated

OPTIONS = {"batch_size": 4, "learning_rate": 0.003, "device": "cpu", "samples": 0, "eval_every": 0}


def play(scene, model, data, run, options):
    command = [sys.executable, Path(__file__).with_name("on_ray.py"), scene, model, data, run]
    done = subprocess.run(
        isolated([*command, json.dumps(options)]),
        capture_output=True,
        text=True,
        env=os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"},
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done


@pytest.mark.hosts
def test_a_run_outlives_a_worker_and_then_a_node(llama, data, tmp_path):
    options = OPTIONS | {"max_steps": 150, "checkpoint_every": 5}
    whole = tunesmith.train(llama, data, output=tmp_path / "whole", **options)
    play("two_nodes", llama, data, tmp_path / "disturbed", options)
    told = (tmp_path / "disturbed" / "run.log").read_text()
    assert "there are now 2" in told
    assert "there are now 1" in told
    assert told.count("Resuming after step") >= 2
    tiny.assert_close_runs(whole.path, tmp_path / "disturbed")


def test_a_ray_dataset_trains_as_any_stream_and_only_loopback_listens(llama, data, tmp_path):
    options = OPTIONS | {"max_steps": 12}
    stream = datasets.Dataset.from_list(tiny.questions(22)).to_iterable_dataset()
    whole = tunesmith.train(llama, stream, output=tmp_path / "whole", **options)
    done = play("local_with_a_dataset", llama, data, tmp_path / "ray", options)
    tiny.assert_close_runs(whole.path, tmp_path / "ray")
    addresses = map(ipaddress.ip_address, json.loads(done.stdout.splitlines()[-1]))
    assert {(getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses} == {True}
