import pytest
import torch

from tunesmith.backends import cpu, devices
from tunesmith.errors import ConfigError


def chosen_matmul(asked):
    return devices.choose_compute("cpu", "fp32", None, asked).matmul


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16")]
)
def test_a_gpu_gets_bf16_only_in_hardware(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    compute = devices.choose_compute("auto", "auto", torch.bfloat16)
    assert (compute.device.type, compute.precision) == ("cuda", expected)


@pytest.mark.parametrize(
    ("has_bf16", "bf16", "int16", "stored", "expected"),
    [
        (True, 2.0, 1.0, torch.bfloat16, "bf16"),
        (False, 2.0, 1.0, torch.bfloat16, "fp32"),
        (True, 1.1, 1.1, torch.bfloat16, "fp32"),
        (True, 2.0, 2.0, torch.float32, "fp32"),
        (False, 0.3, 1.3, torch.float16, "int16"),
        (True, 2.0, 1.8, torch.bfloat16, "int16"),  # as with VNNI and AVX-512 BF16
        (True, 6.0, 1.8, torch.bfloat16, "bf16"),  # as with AMX
    ],
)
def test_a_cpu_gets_a_coarser_precision_only_if_it_is_faster_and_the_model_is_stored_in_16_bits(
    monkeypatch, has_bf16, bf16, int16, stored, expected
):
    rates = {torch.bfloat16: {"torch": bf16}, torch.float32: {"torch": 1, "int16": int16}}
    monkeypatch.setattr(cpu, "cpu_features", lambda: {"avx512_bf16": has_bf16})
    monkeypatch.setattr(devices, "objection", lambda: None)
    monkeypatch.setattr(devices, "matmul_rates", lambda _, dtype: rates[dtype])
    assert devices.choose_compute("cpu", "auto", stored).precision == expected


def test_int16_is_refused_where_it_cannot_run_and_auto_does_without(monkeypatch):
    with pytest.raises(ConfigError, match="Leave --matmul out"):
        devices.choose_compute("cpu", "int16", None, "torch")
    assert devices.choose_compute("cpu", "auto", torch.float16, "torch").precision == "fp32"
    monkeypatch.setattr(devices, "objection", lambda: "there is no C compiler")
    with pytest.raises(ConfigError, match=r"(?s)no C compiler.*pip install ziglang"):
        devices.choose_compute("cpu", "int16", None)


def test_a_missing_device_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="no cuda device"):
        devices.choose_backend("cuda")


def absent(*_):
    raise AttributeError


@pytest.mark.parametrize("broken", [absent, lambda x, weight, _: x @ weight.T * 2])
def test_a_back_end_that_is_absent_or_wrong_is_not_chosen(monkeypatch, tmp_path, broken):
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu.matmul, "onednn", broken)
    assert chosen_matmul("auto") != "onednn"
    with pytest.raises(ConfigError, match="--matmul auto"):
        chosen_matmul("onednn")


@pytest.mark.parametrize(("rate", "expected"), [(2.0, "onednn"), (1.05, "torch")])
def test_the_faster_back_end_is_chosen_by_one_timing(monkeypatch, tmp_path, rate, expected):
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path))
    timings = [{"torch": 1.0, "onednn": rate}]
    monkeypatch.setattr(devices, "_time_matmuls", lambda *_: timings.pop())
    assert [chosen_matmul("auto") for _ in range(2)] == [expected] * 2
