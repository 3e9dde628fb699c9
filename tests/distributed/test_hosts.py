"""Runs across two hosts that share no folder, against one worker that trains alone."""

import shutil
import signal
import sys
import time

import psutil
import pytest
import torch

import tunesmith
from tests import tiny
from tests.hosts import finish, two_hosts
from tunesmith import storage
from tunesmith.backends.cpu.matmul import objection

pytestmark = pytest.mark.hosts

USUAL = {"batch_size": 4, "learning_rate": 0.003, "device": "cpu", "samples": 0, "eval_every": 0}
USUAL["eval_fraction"] = 0.1  # the `train` fixture changes the default, but only in this process
LONG = {"max_steps": 100, "checkpoint_every": 5, "method": "full"}
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
HUNGRY = """
import pathlib, torch, tunesmith

class Hungry(tunesmith.SFT):
    def normalizer(self, batch):
        mark = pathlib.Path(__file__).with_name("has-failed")
        if batch.step == 8 and torch.distributed.get_rank() == 1 and not mark.exists():
            mark.touch()
            torch.empty(2**60, dtype=torch.uint8)
        return super().normalizer(batch)
"""


@pytest.fixture
def hosts(llama, data):
    """Each has its own copy of the model, and only the first has the data."""
    objection()  # compiles the CPU kernels, which each host of each test would otherwise do
    kernels = storage.cache_folder() / "kernels"
    with two_hosts() as both:
        for host in both:
            shutil.copytree(llama, host.files / "model")
            if kernels.exists():
                shutil.copytree(kernels, host.files / "cache/kernels")
        shutil.copy(data, both[0].files / "data.jsonl")
        yield both


@pytest.fixture
def alone(llama, data, tmp_path):
    def train(**options):
        return tunesmith.train(llama, data, output=tmp_path / "alone", **USUAL | options).path

    return train


def training(output="run", **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (USUAL | options).items()]
    return ["-m", "tunesmith", "train", "model", "data.jsonl", "-o", output, *flags]


def torchrun(hosts, command, **variables):
    start = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    start.append(f"--master-addr={hosts[0].address}")
    return [h.start(*start, f"--node-rank={n}", *command, **variables) for n, h in enumerate(hosts)]


def succeed(*processes):
    outcomes = [finish(process) for process in processes]
    assert not any(status for status, _ in outcomes), "\n".join(text for _, text in outcomes)
    return outcomes[0][1]


def interrupt_after_a_checkpoint(process, run):
    """Press Ctrl-C, for tunesmith alone."""
    while not list(run.glob("checkpoints/step-*/checkpoint.json")):
        assert process.poll() is None, process.log.read_text()
        time.sleep(0.01)
    family = psutil.Process(process.pid).children(recursive=True)
    [one for one in family if "tunesmith" in one.cmdline()][-1].send_signal(signal.SIGINT)
    assert "Stopped and saved after step" in (told := finish(process)[1]), told


def start_ray(hosts, head_cores):
    head, other = hosts
    small = ["--object-store-memory=100000000", "--disable-usage-stats"]
    small += [
        "--no-monitor",
        "--include-log-monitor=false",
    ]  # Ray gives its agents seconds to start
    first = ["--head", "--port=6379", "--include-dashboard=false", f"--num-cpus={head_cores}"]
    second = [f"--address={head.address}:6379", f"--num-cpus={2 - head_cores}"]
    for host, role in ((head, first), (other, second)):
        succeed(host.start(*RAY, "start", *role, *small, f"--node-ip-address={host.address}"))
    return {"ray": f"{head.address}:6379", "devices": 2}


def test_torchrun_shards_stops_and_resumes_with_no_shared_folder(hosts, alone, train):
    first, second = hosts
    shutil.copytree(unrelated := train().path, second.files / "run")  # at the same path
    leader, follower = torchrun(hosts, training(shard=True, **LONG))
    interrupt_after_a_checkpoint(leader, first.files / "run")
    finish(follower)

    program = "import shutil, tunesmith; shutil.copytree(tunesmith.resume('run').path, 'result')"
    told = succeed(*torchrun(hosts, ["--no-python", sys.executable, "-c", program]))
    assert "Resuming after step" in told
    tiny.assert_close_runs(alone(**LONG), first.files / "run")
    tiny.assert_same_run(first.files / "run", second.files / "result")
    tiny.assert_same_run(unrelated, second.files / "run")


def test_torchrun_names_the_host_that_lacks_the_model(hosts, alone):
    first, second = hosts
    shutil.rmtree(second.files / "model")  # under another name, it would be found by its checksum
    for status, told in map(finish, torchrun(hosts, training(max_steps=4))):
        assert status
        assert "Error: Worker 1 on tunesmith-" in told, told
        assert "model: no such folder" in told
    shutil.copytree(first.files / "model", second.files / "model")
    succeed(*torchrun(hosts, training(max_steps=4)))
    tiny.assert_close_runs(alone(max_steps=4), first.files / "run", 1e-4)


def test_under_torchrun_a_stream_needs_a_url_and_then_trains(hosts, alone):
    first, options = hosts[0], {"max_steps": 8, "stream": True}
    s3 = {"AWS_ENDPOINT_URL": f"http://{first.address}:9000"}
    first.start(sys.executable, "-m", "moto.server", "-H", first.address, "-p", 9000)
    for status, told in map(finish, torchrun(hosts, training(**options))):
        assert status
        assert "or a URL such as s3://bucket/run" in told, told
    assert not (first.files / "run").exists()

    def with_s3(call):
        succeed(first.start(sys.executable, "-c", f"import s3fs; s3fs.S3FileSystem().{call}", **s3))

    with_s3("mkdir('bucket')")
    succeed(*torchrun(hosts, training("s3://bucket/run", **options), **s3))
    with_s3("get('bucket/run', 'fetched', recursive=True)")
    tiny.assert_close_runs(alone(**options), first.files / "fetched", 1e-4)


def test_ray_trains_a_stream_with_a_worker_on_each_host(hosts, alone):
    first, options = hosts[0], {"max_steps": 8, "stream": True}
    succeed(first.start(sys.executable, *training(**options, **start_ray(hosts, head_cores=1))))
    tiny.assert_close_runs(alone(**options), first.files / "run", 1e-4)
    assert not (hosts[1].files / "run").exists()


def test_ray_starts_sharded_workers_again_when_one_runs_out_of_memory(hosts, alone):
    first, options = hosts[0], {"max_steps": 12, "checkpoint_every": 2, "method": "full"}
    for host in hosts:
        (host.files / "hungry.py").write_text(HUNGRY)
    own = {"shard": True, "objective": f"{first.home}/hungry.py:Hungry", "preserve": 0}
    command = training(**options | own, **start_ray(hosts, head_cores=1))
    told = succeed(first.start(sys.executable, *command))
    assert told.index("Starting the workers again") < told.index("Resuming after step")
    weights = [tiny.weights_of(run) for run in (alone(preserve=0, **options), first.files / "run")]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


def test_ray_brings_checkpoints_and_the_result_to_a_head_that_trains_nothing(hosts, alone):
    head, other = hosts
    run = head.files / "run"
    driver = head.start(sys.executable, *training(**LONG, **start_ray(hosts, head_cores=0)))
    interrupt_after_a_checkpoint(driver, run)
    assert f"tunesmith resume {head.home}/run" in driver.log.read_text()

    shutil.rmtree(other.files / "cache")  # as if the node had been replaced
    succeed(head.start(sys.executable, "-m", "tunesmith", "resume", "run"))
    tiny.assert_close_runs(whole := alone(**LONG), run)
    assert {p.name for p in run.glob("checkpoints/*")} == {"step-95", "step-100"}
    assert {p.name for p in run.iterdir()} == {p.name for p in whole.iterdir()}
    told = (run / "run.log").read_text()
    assert told.index("Stopped and saved") < told.index("Resuming after step")
