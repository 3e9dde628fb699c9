"""Suggested commands, as the system's own shell reads them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tunesmith import shell

WORDS = ["runs/a", r"C:\runs\a", r"C:\Users\Ann Lee\run", "Ann's", "a&b", "(old);x", "<a>|^", ""]


def test_the_shell_reads_each_word_back():
    program = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    assert json.loads(subprocess.check_output(shell.join(program + WORDS), shell=True)) == WORDS


@pytest.mark.skipif(not shutil.which("pwsh"), reason="no pwsh on the PATH")
def test_powershell_reads_back_what_is_quoted_for_windows(monkeypatch, tmp_path):
    words = [*WORDS, "$HOME", "$(1)", "%a%", 'Ann\'s "a"', "\u2018a\u201d", "a b\\", '`\x1b\n$a"']
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        line = shell.join(["show", *words])
    script = tmp_path / "show.ps1"
    show = "function show { ConvertTo-Json $args -EscapeHandling EscapeNonAscii }"
    script.write_text(f"{show}\n{line}", "utf-8-sig")
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    shown = subprocess.check_output(["pwsh", "-NoProfile", script], env=os.environ | quiet)
    assert line.isprintable()
    assert json.loads(shown) == words
