"""A local worker's program, with the faults that a test has listed in a folder.

Each fault strikes once, also across restarts, and leaves a file to show that it did.
"""

import json
import os
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import torch

from tunesmith.distributed import local
from tunesmith.models.weights import stored
from tunesmith.training import writers

usual_work = local._work


def prepare(monkeypatch, folder, ooms, apart=()):
    """`ooms` lists (rank, "module:owner", function, call). The ranks `apart` write no files."""
    folder.mkdir()
    (folder / "faults.json").write_text(json.dumps([ooms, apart]))
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    monkeypatch.setenv("FAULTS", str(folder))
    monkeypatch.setattr(local, "_work", work)


def work(*arguments):
    folder, rank = Path(os.environ["FAULTS"]), int(os.environ["LOCAL_RANK"])
    ooms, apart = json.loads((folder / "faults.json").read_text())
    for number, (victim, owner, name, call) in enumerate(ooms):
        if victim == rank and not (mark := folder / f"oom-{number}").exists():
            run_out_of_memory(resolve_name(owner), name, call, mark)
    if rank in apart:  # as on a host that does not see rank 0's folder
        writers.os = SimpleNamespace(path=SimpleNamespace(exists=lambda _: False))
    save_file = stored.save_file

    def noting(tensors, *arguments, **options):
        with (folder / f"written-{rank}").open("a") as file:
            print(sum(tensor.nbytes for tensor in tensors.values()), file=file)
        save_file(tensors, *arguments, **options)

    stored.save_file = noting
    usual_work(*arguments)


def run_out_of_memory(owner, name, call, mark):
    function, calls = getattr(owner, name), count(1)

    def failing(*arguments, **options):
        if next(calls) == call:
            mark.touch()
            torch.empty(2**60, dtype=torch.uint8)
        return function(*arguments, **options)

    setattr(owner, name, failing)
