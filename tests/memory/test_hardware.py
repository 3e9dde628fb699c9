import pytest

import tunesmith
from tunesmith.backends.machines import GIB, other_machine
from tunesmith.config.hardware import DATA_SHEETS, data_sheet
from tunesmith.errors import ConfigError


@pytest.mark.parametrize(
    ("description", "kind", "gib", "tflops"),
    [
        ("h100-80gb", "cuda", 78.5, 989),
        ("RTX 5090", "cuda", 31, 210),
        ("rtx4060ti", "cuda", 7, 44.1),
        ("rtx-4060-ti-16GB", "cuda", 15, 44.1),
        ("rx9070xt", "cuda", 15, 195),
        ("m1-16gb", "mps", 32 / 3, 2.6),
        ("m4-24gb", "mps", 16, 4.6),
        ("M4 Pro 48GB", "mps", 36, 9.2),
        ("RTX 4060 Ti 16 GB, host=64gb", "cuda", 15, 44.1),
        ("m4-max-128gb", "mps", 96, 18.4),
        ("mps-64gb,tflops=20", "mps", 48, 20),
        ("cuda-48gb, tflops=150.5", "cuda", 47, 150.5),
    ],
)
def test_a_machine_is_named_by_its_chip_and_its_memory(description, kind, gib, tflops):
    machine = other_machine(description, None, None)
    assert machine.kind == kind
    assert (machine.budget / GIB, machine.flops / 1e12) == pytest.approx((gib, tflops))


@pytest.mark.parametrize("chip", DATA_SHEETS)
def test_each_row_of_the_table_is_a_machine(chip):
    name = chip if DATA_SHEETS[chip].gib else f"{chip}-32gb"
    half, full = (other_machine(name, precision, None) for precision in (None, "fp32"))
    assert half.budget > half.baseline
    assert half.host_budget > half.host_baseline
    assert 1 <= half.flops / full.flops <= 16


def test_a_named_machine_is_not_told_to_take_more_memory_than_it_has(llama):
    suggestions = tunesmith.plan(llama, hardware="mps-1gb").suggestions
    assert "use a device with" in suggestions[-1]
    assert "--memory" not in "".join(suggestions)


def test_a_described_host_and_speed_reach_the_plan(llama):
    slow, fast = (
        tunesmith.plan(llama, hardware=f"cuda-48gb,host=200gb,tflops={rate}") for rate in (1, 900)
    )
    assert (slow.budget_bytes, slow.host_budget_bytes) == (47 * GIB, 190 * GIB)
    assert slow.step_seconds > fast.step_seconds


@pytest.mark.parametrize(
    ("description", "remedy"),
    [
        ("h100", "Try h100-80gb."),
        ("4060", "Try rtx4060, rtx4060ti."),
        ("rtx5900", "rtx5090"),
        ("rtx4600", "rtx4060"),
        ("MacBook M4 24GB", "Try m4."),
        ("m4", "Add it: m4-24gb."),
        ("m4-0gb", "cuda-48gb"),
        ("geforce", "rtx3060, "),
        (",host=8gb", "rtx3060, "),
        ("t4,host=lots", "host=128gb"),
        ("t4,tflops=0", "tflops=150"),
        ("t4,watts=70", "tflops=150"),
    ],
)
def test_a_mistake_gets_the_near_names_or_the_syntax(description, remedy):
    with pytest.raises(ConfigError) as error:
        data_sheet(description)
    assert remedy in str(error.value)
