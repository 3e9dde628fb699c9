import re
import shlex

import pytest

from tunesmith.cli import groups
from tunesmith.cli.aliases import take_aliases
from tunesmith.cli.commands import app
from tunesmith.cli.flags import OPTIONS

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
    assert groups.OTHER not in groups.sections(name, list(OPTIONS[name].model_fields))


def test_help_begins_with_a_dozen_options(command):
    _, out, _ = command("train", "--help")
    common = out.partition(groups.COMMON)[2].partition("╰")[0]
    flags = re.findall(r"^│ (--[a-z-]+)", common, re.MULTILINE)
    assert len(flags) == 12
    assert {"--output", "--epochs", "--learning-rate", "--batch-size"} <= set(flags)
    assert out.index(groups.COMMON) < out.index("--alpha")
