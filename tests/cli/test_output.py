"""What the command line prints stays text, and losing it costs nothing else."""

import os
import pty
import subprocess
import sys

import pytest

from tunesmith.cli import main
from tunesmith.errors import shell_word

ODD_NAME = "my run\x1b[2J\n'$(x)"


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def gone_terminal():
    """Writing to it gives EIO."""
    master, terminal = pty.openpty()
    os.close(master)
    return terminal


def run_into(descriptor, *arguments):
    try:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, stdout=descriptor, stderr=descriptor, timeout=300).returncode
    finally:
        os.close(descriptor)


def test_a_run_finishes_though_nothing_reads_its_output(llama, data, tmp_path, monkeypatch):
    line = ["train", llama, data, "-o", tmp_path / "run", "--max-steps", 2, "--samples", 0]
    with os.fdopen(closed_pipe(), "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        assert main([str(word) for word in line]) == 0
    assert (tmp_path / "run" / "summary.json").exists()


WORK = """
import logging, pathlib, sys
from tunesmith import progress
from tunesmith.reports import terminal

with terminal.showing(), progress.task("Training", 3) as task:
    for _ in range(3):
        logging.getLogger("tunesmith").warning("a message")
        print("another library's", file=sys.stderr)
        task.advance(detail="loss 1")
pathlib.Path(sys.argv[1]).touch()
"""


@pytest.mark.parametrize("stream", [closed_pipe, gone_terminal])
@pytest.mark.parametrize("draws_bars", ["0", "1"])
def test_work_from_python_goes_on_too(stream, draws_bars, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", draws_bars)
    monkeypatch.setenv("TTY_INTERACTIVE", draws_bars)
    assert run_into(stream(), "-c", WORK, tmp_path / "done") == 0
    assert (tmp_path / "done").exists()


def test_a_mistake_keeps_its_status_when_the_terminal_has_gone():
    assert run_into(gone_terminal(), "-m", "tunesmith", "train", "--nothing") == 2


@pytest.mark.parametrize("path", ["plain", "a b", "it's", "é\\n\t", ODD_NAME, "\udcff\x9b"])
def test_a_shell_reads_a_quoted_path_back(path):
    word = shell_word(path)
    assert word.isprintable()
    assert subprocess.check_output(["bash", "-c", f"printf %s {word}"]) == os.fsencode(path)


def test_escapes_in_a_path_are_shown_and_its_hints_work(command, llama, data, tmp_path):
    run = tmp_path / ODD_NAME
    _, out, err = command("train", llama, data, "-o", run, "--max-steps", 1, "--samples", 0)
    hinted = out.partition("tunesmith train --config ")[2].partition(" --eval-fraction")[0]
    subprocess.run(["bash", "-c", f"grep -q format {hinted}"], check=True, stdin=subprocess.DEVNULL)
    printed = [out, err, *command("export", run, "-o", tmp_path / f"{ODD_NAME}2")[1:]]
    printed += command("plan", tmp_path / f"{ODD_NAME}2")[1:]
    printed += command("resume", tmp_path / f"{ODD_NAME}3")[1:]
    assert "\x1b" not in "".join(printed)
    assert "my run\\x1b[2J\\n'$(x)2" in printed[2]
