"""Only `backends` knows the kinds of device, and a new kind is one class and one row."""

import ast
from pathlib import Path
from typing import get_args

import pytest

import tunesmith
from tunesmith.backends import BACKENDS, Backend, is_compiled
from tunesmith.config import Device, Settings
from tunesmith.config.hardware import DATA_SHEETS, DataSheet

SOURCE = Path(tunesmith.__file__).parent
ATTRIBUTES = {f"is_{name}" for name in BACKENDS}


def names_a_device(node):
    parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return any(isinstance(part, ast.Constant) and part.value in BACKENDS for part in parts)


def is_a_device_test(node):
    """A comparison with a device's name, a table or a look-up by one, or a device's own API."""
    match node:
        case ast.Compare(left, _, others):
            return any(map(names_a_device, [left, *others]))
        case ast.Dict(keys):
            return any(map(names_a_device, keys))
        case ast.Subscript(table, key):
            return names_a_device(key) and ast.unparse(table) != "Literal"
        case ast.MatchValue(value):
            return names_a_device(value)
        case ast.Attribute(owner, name):
            is_torch = ast.unparse(owner) in ("torch", "torch.backends")
            return name in ATTRIBUTES or (is_torch and name in BACKENDS)
    return False


def device_tests(code):
    return [node for node in ast.walk(ast.parse(code)) if is_a_device_test(node)]


def test_nothing_outside_backends_tests_the_type_of_a_device():
    found = [
        f"{path.relative_to(SOURCE)}:{node.lineno}: {ast.unparse(node)}"
        for path in SOURCE.rglob("*.py")
        if SOURCE / "backends" not in path.parents
        for node in device_tests(path.read_text("utf-8"))
    ]
    assert not found, "Ask the Backend, and give it a field if it lacks one."


@pytest.mark.parametrize(
    "code",
    [
        "x.device.type == 'cuda'",
        "kind in ('mps', 'xla')",
        "SIZES = {'cpu': 1}",
        "SIZES['cpu']",
        "x.is_cuda",
        "torch.cuda.synchronize()",
        "torch.backends.mps.is_available()",
        "match kind:\n case 'xla': pass",
    ],
)
def test_each_way_of_testing_it_is_found(code):
    assert device_tests(code)


def test_the_table_has_the_devices_that_the_option_names():
    assert {"auto", *BACKENDS} == set(get_args(Device))
    assert all(name == backend.name for name, backend in BACKENDS.items())


@pytest.mark.parametrize("name", BACKENDS)
def test_what_a_back_end_refuses_is_an_option(name):
    options = {option.partition(" ")[0] for option in BACKENDS[name].unsupported}
    assert options <= Settings.fields().keys()


def test_a_new_back_end_needs_only_its_speeds_to_be_planned_for(llama, monkeypatch):
    class Gadget(Backend):
        name = "mps"  # `--device` takes only the names in `Device`
        memory_speed = link_speed = 1e9
        utilization = 0.5
        pack_tokens = (300, 300)

    monkeypatch.setitem(BACKENDS, "mps", Gadget())
    sheet = DataSheet("mps", 8, 8, "fp32", 1, 1)
    monkeypatch.setitem(DATA_SHEETS, "gadget", sheet)
    plan = tunesmith.plan(llama, hardware="gadget", max_length=100, batch_size=8)
    assert (plan.fits, plan.levers.pack_tokens) == (True, 300)


@pytest.mark.parametrize("device", [None, "auto", *BACKENDS])
def test_only_xla_is_compiled_and_a_device_need_not_be_named(device):
    assert is_compiled(device) == (device == "xla")
