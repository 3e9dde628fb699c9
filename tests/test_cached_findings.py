"""The cache holds only true findings, and none outlives a change to the code."""

import pytest
import torch

from tests import tiny
from tunesmith import storage
from tunesmith.backends import HOST, devices
from tunesmith.backends.devices import Compute, matmul_rates
from tunesmith.backends.memory import CPU
from tunesmith.errors import FitError
from tunesmith.models.forward import probe
from tunesmith.models.forward.base import PlainForward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.forward.rehearsal import Recipe

FP32 = Compute(CPU, "fp32")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(HOST, "timed_matmul", (16, 16, 16))


def chosen(config):
    return probe.choose_forward(config, FP32, "auto", Recipe()).kind


def out_of_memory(*_):
    torch.empty(2**60, dtype=torch.uint8)


def failing(*_):
    raise RuntimeError("the driver is busy")


def test_running_out_of_memory_while_timing_is_not_remembered(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(HOST, "matmul", lambda *_: out_of_memory)
        with pytest.raises(FitError, match="run the command again"):
            matmul_rates(HOST, "fp32", ["torch"])
    assert matmul_rates(HOST, "fp32", ["torch"])["torch"] > 0


def test_a_timing_on_a_busy_machine_does_not_serve_an_idle_one(monkeypatch):
    for is_busy, rate in [(True, 1.0), (False, 9.0)]:
        monkeypatch.setattr(devices, "_is_busy", lambda is_busy=is_busy: is_busy)
        monkeypatch.setattr(devices, "_time_matmuls", lambda *_, rate=rate: {"torch": rate})
        assert FP32.rate == rate


def test_a_back_end_that_failed_once_is_tried_again(monkeypatch):
    if "onednn" not in HOST.working_matmuls("fp32"):
        pytest.skip("oneDNN does not work here")
    with monkeypatch.context() as patch:
        patch.setattr(torch.ops.mkldnn, "_linear_pointwise", failing)
        assert "onednn" not in HOST.working_matmuls("fp32")
    assert "onednn" in HOST.working_matmuls("fp32")


def test_an_error_in_the_probe_does_not_pin_a_model_to_the_plain_path(monkeypatch):
    config = tiny.config_of("llama")
    with monkeypatch.context() as patch:
        patch.setattr(PackedForward, "_outputs", failing)
        assert chosen(config) is PlainForward
        patch.setattr(PackedForward, "_outputs", out_of_memory)
        with pytest.raises(FitError, match="run the command again"):
            chosen(config)
    assert chosen(config) is PackedForward


def test_findings_are_kept_until_the_code_changes(monkeypatch):
    config = tiny.config_of("llama")
    found = matmul_rates(HOST, "fp32", ["torch"]), chosen(config)
    monkeypatch.setattr(devices, "_time_matmuls", lambda *_: {"torch": 1.0})
    monkeypatch.setattr(probe, "_compare", lambda *_: {"gradients": "they differ"})
    assert (matmul_rates(HOST, "fp32", ["torch"]), chosen(config)) == found
    monkeypatch.setattr(storage, "code_digest", lambda: "other")
    assert matmul_rates(HOST, "fp32", ["torch"]) == {"torch": 1.0}
    assert chosen(config) is PlainForward
