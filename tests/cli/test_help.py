import re
import shlex

import pytest

from tunesmith.cli.aliases import take_aliases
from tunesmith.cli.commands import app
from tunesmith.cli.flags import COMMON, OPTIONS, flag_fields, sections

COMMANDS = [name for name in app if not name.startswith("-")]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_an_example_that_parses(command, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    _, out, _ = command(name, "--help")
    examples = re.findall(rf"^ +tunesmith ({name} .*)", out, re.MULTILINE)
    assert examples
    for example in examples:
        words, _ = take_aliases(app, shlex.split(example))
        function, *_ = app.parse_args(words, exit_on_error=False)
        assert function.__name__ == name.replace("-", "_")


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_has_a_section(name):
    listed = [option for options in sections(name).values() for option in options]
    assert sorted(listed) == sorted(flag_fields(name))


def test_help_begins_with_the_common_options(command):
    _, out, _ = command("train", "--help")
    common = out.partition(COMMON)[2].partition("╰")[0]
    flags = re.findall(r"^│ (--[a-z-]+)", common, re.MULTILINE)
    assert len(flags) == 13
    assert {"--output", "--objective", "--epochs", "--learning-rate", "--batch-size"} <= set(flags)
    assert "--alpha" not in out
    assert "--help-all" in out
    _, everything, _ = command("train", "--help-all")
    assert everything.index(COMMON) < everything.index("--alpha")
