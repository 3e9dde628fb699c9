"""Scenes on a real Ray cluster. `test_ray.py` runs each as a program, in a network of its own."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

import tunesmith
from tunesmith.distributed.ray_cluster import connected, quiet
from tunesmith.prediction.journal import Journal


def steps_in(run):
    path = Path(run, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def workers_on(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [p for p in raylet.children(recursive=True) if "RayTrainWorker" in str(p.cmdline())]


@contextmanager
def cluster_of_two():
    with quiet() as starting:
        cluster, where = Cluster(), {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
        try:
            with starting as for_workers:
                cluster.add_node(include_dashboard=False, **where)
                second = cluster.add_node(**where)
                ray.init(cluster.address, runtime_env={"env_vars": for_workers})
            yield cluster, second
        finally:
            ray.shutdown()
            cluster.shutdown()


def two_nodes(model, data, run, options):
    """First a worker is killed, and later its node is lost for good."""

    def disturb():
        while steps_in(run) < 12:
            time.sleep(0.01)
        (worker,) = workers_on(second)
        os.kill(worker.pid, signal.SIGKILL)
        while steps_in(run) < 60:
            time.sleep(0.01)
        cluster.remove_node(second, allow_graceful=False)

    with cluster_of_two() as (cluster, second):
        threading.Thread(target=disturb, daemon=True).start()
        tunesmith.train(model, data, output=run, ray=cluster.address, devices=2, **options)


def local_with_a_dataset(model, data, run, options):
    with connected("local"):
        rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
        dataset = ray.data.from_items(rows, override_num_blocks=5)
        tunesmith.train(model, dataset, output=run, ray="local", **options)
        ours = {process.pid for process in psutil.Process().children(recursive=True)}
        sockets = [one for one in psutil.net_connections("tcp") if one.pid in ours]
        print(json.dumps(sorted({one.laddr.ip for one in sockets if one.status == "LISTEN"})))


def predicting(model, data, output, options):
    """With `kill`, the workers are killed once the first row is answered."""
    add = Journal.add

    def add_and_kill(journal, *arguments):
        add(journal, *arguments)
        for process in psutil.Process().children(recursive=True) if len(journal) == 1 else ():
            if "ray::Worker" in str(process.cmdline()):
                process.kill()

    if options.pop("kill"):
        Journal.add = add_and_kill
    done = tunesmith.predict(model, data, output, ray="local", devices=2, **options)
    assert done.resumed == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:5], json.loads(sys.argv[5]))
