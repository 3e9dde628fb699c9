"""Programs that follow the last release's docs keep working. The interface may only grow."""

from importlib import import_module
from pathlib import Path

import pytest
import yaml

import tunesmith
from tests import interface
from tunesmith.cli.flags import OPTIONS
from tunesmith.config.aliases import aliases_for
from tunesmith.shell import as_flag

RELEASED = yaml.safe_load(Path(__file__).with_name("released_interface.yaml").read_text())


def missing(released, today):
    """For each key, the released items that are gone."""
    gone = {key: set(items) - set(today.get(key, ())) for key, items in released.items()}
    return {key: items for key, items in gone.items() if items}


def test_exported_names():
    for module, names in RELEASED["names"].items():
        assert [name for name in names if not hasattr(import_module(module), name)] == []
    assert not missing(RELEASED["names"], interface.names())


def test_errors_are_caught_as_before():
    for name in RELEASED["names"]["tunesmith.errors"]:
        base = KeyboardInterrupt if name == "Interrupted" else tunesmith.TunesmithError
        assert issubclass(getattr(tunesmith.errors, name), base)
    error = tunesmith.TunesmithError("what", "how")
    assert (error.problem, error.remedy) == ("what", "how")


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_signatures(name):
    released, today = RELEASED["signatures"][name], interface.signature(interface.functions()[name])
    required = {*released["positional"], *released["keyword"]}
    for place, parameters in today.items():  # a parameter that was required may gain a default
        bare = [one.partition("=")[0] for one in parameters]
        today[place] = [a if a in required else b for a, b in zip(bare, parameters, strict=True)]
    assert today["positional"][: len(released["positional"])] == released["positional"]
    before, now = ({*one["positional"], *one["keyword"]} for one in (released, today))
    assert before <= now
    assert all("=" in added for added in now - before - {"**"})


def test_result_types_keep_their_attributes():
    assert not missing(RELEASED["types"], interface.result_types())


def test_a_run_keeps_its_attributes(train, tmp_path):
    run = train(max_steps=1)
    assert (run.path, run.output) == (tmp_path / "run", str(tmp_path / "run"))
    assert [name for name in RELEASED["types"]["Summary"] if not hasattr(run.summary, name)] == []


@pytest.mark.parametrize("command", RELEASED["options"])
def test_options_keep_their_defaults_and_choices(command):
    released, today = RELEASED["options"][command], interface.options()[command]
    aliases = aliases_for(today)  # an option may live on as another name for a new one
    released = {name: values for name, values in released.items() if name not in aliases}
    assert not missing(released, today)
    assert {name: today[name][0] for name in released} == {k: v[0] for k, v in released.items()}


def test_commands_keep_their_arguments_and_flags():
    today = interface.commands()
    for command, released in RELEASED["commands"].items():
        assert today[command]["arguments"] == released["arguments"], command
        gone = set(released["flags"]) - set(today[command]["flags"])
        aliases = aliases_for(OPTIONS[command].fields()) if command in OPTIONS else {}
        assert gone <= set(map(as_flag, aliases)), command


def test_json_keys(llama, tmp_path):
    assert not missing(RELEASED["json"], interface.json_keys(llama, tmp_path))
