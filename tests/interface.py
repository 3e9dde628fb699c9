"""Describes the public interface of whichever tunesmith is imported: what its user docs show.

To pin a release: `PYTHONPATH=RELEASE/src python -m tests.interface > tests/released_interface.yaml`
"""

import contextlib
import inspect
import io
import json
import os
import re
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import yaml

import tunesmith
from tests import tiny
from tunesmith import errors
from tunesmith.cli import main
from tunesmith.cli.commands import app
from tunesmith.cli.flags import OPTIONS

ZOO_CONFIG = """
trainer:
  init:
    model: {name: llama, hidden_size: 32, num_hidden_layers: 1, num_heads: 2, vocab_size: 300,
            filter_size: 64, max_position_embeddings: 64}
    logging: {log_steps: 1}
    loop: {max_steps: 2}
"""


def names():
    """The names in each public module."""
    raised = [name for name, value in vars(errors).items() if inspect.isclass(value)]
    return {"tunesmith": list(tunesmith.__all__), "tunesmith.errors": raised}


def functions():
    """The public functions, and the methods of `Model`, by name."""
    found = {name: getattr(tunesmith, name) for name in tunesmith.__all__}
    found |= {f"Model.{k}": v for k, v in vars(tunesmith.Model).items() if k[0] != "_"}
    return {name: value for name, value in found.items() if inspect.isfunction(value)}


def signature(function):
    """A function's parameters as `name` or `name=default`: those by position, and by keyword."""
    found = {"positional": [], "keyword": []}
    for one in inspect.signature(function).parameters.values():
        place = "positional" if one.kind is one.POSITIONAL_OR_KEYWORD else "keyword"
        text = str(one.replace(annotation=one.empty))
        found[place].append("**" if one.kind is one.VAR_KEYWORD else text)
    return found


def result_types():
    """Each result type's attributes, from the Python reference, which the code generates."""
    page = Path(tunesmith.__file__).parents[2] / "docs/reference/python.md"
    table = page.read_text(encoding="utf-8").partition("## Results")[2].partition("## Errors")[0]
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\| (.*) \|$", table)
    return {name: re.findall(r"`(\w+)`", attributes) for name, attributes in rows}


def options():
    """Each command's options: the default, followed by the choices if there are any."""
    return {
        command: {
            name: [field.default, *_choices(field.annotation)]
            for name, field in kind.fields().items()
        }
        for command, kind in OPTIONS.items()
    }


def commands():
    """Each command's arguments in order, and its flags, with `=` or `=...` if they take values."""
    found, usual = {}, app.default_parameter
    for command in (name for name in app if name[0] != "-"):
        arguments, flags = [], []
        for one in app[command].assemble_argument_collection(default_parameter=usual):
            if one.children or not one.parse:
                continue
            several = "..." if one.parameter.consume_multiple else ""
            values = "" if one.resolved_hint is bool else f"={several}"
            if one.index is None:
                flags += [name + values for name in one.names]
            else:
                arguments.append(one.name + ("..." if one.is_var_positional() else ""))
        found[command] = {"arguments": arguments, "flags": flags}
    return found


@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # `doctor` would ask the Hub
def json_keys(model, folder):
    """The keys that each command prints with `--json`, nested ones as `outer.inner`."""
    rows = [*tiny.questions(22), {"question": "Why?", "answer": ""}]
    data, run = tiny.write_rows(folder / "data.jsonl", rows), folder / "run"
    asked = tiny.write_rows(folder / "asked.jsonl", rows[:1])
    (folder / "zoo.yaml").write_text(ZOO_CONFIG)
    lines = {
        "train": [model, data, "-o", run, "--max-steps", 1, "--samples", 0, "--eval-fraction", 0.1],
        "resume": [run],
        "plan": [model, data],
        "inspect": [model, data],
        "prepare": [model, data, "-o", folder / "tokens"],
        "evaluate": [run, "--data", data, "--questions", asked],
        "generate": [run, "Who?", "--max-new-tokens", 1],
        "compare": [run, "--data", data, "--samples", 1],
        "predict": [run, asked, "-o", folder / "answered.jsonl", "--max-new-tokens", 1],
        "export": [run, "-o", folder / "out", "--no-check"],
        "import-config": [folder / "zoo.yaml", "-o", folder / "config.yaml"],
        "doctor": [],
    }
    found = {}
    for command, words in lines.items():
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert main([command, *map(str, words), "--json"]) == 0
        found[command] = sorted(set(_keys(json.loads(out.getvalue()))))
    return found


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from _keys(item, f"{prefix}{key}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TUNESMITH_CACHE"] = f"{scratch}/cache"
        keys = json_keys(tiny.save_model(Path(scratch, "model")), Path(scratch))
    described = {
        "names": names(),
        "signatures": {name: signature(function) for name, function in functions().items()},
        "types": result_types(),
        "options": options(),
        "commands": commands(),
        "json": keys,
    }
    print("# Written by tests/interface.py from a release. Never edit it to make a test pass.")
    yaml.safe_dump(described, sys.stdout, default_flow_style=None, sort_keys=False, width=96)
