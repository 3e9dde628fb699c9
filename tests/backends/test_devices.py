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
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["compute_50"])
    compute = devices.choose_compute("auto", "auto", torch.bfloat16)
    assert (compute.device.type, compute.precision) == ("cuda", expected)


ZEN_3, ICE_LAKE = {"sse4a"}, set()
ZEN_5, COOPER_LAKE = {"sse4a", "avx512_bf16"}, {"avx512_bf16"}
WITH_AMX, ARM, ARM_WITH_BF16 = {"avx512_bf16", "amx_bf16"}, {"neon"}, {"neon", "bf16"}


def pretend(monkeypatch, features):
    monkeypatch.setattr(cpu, "cpu_features", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(cpu.compiler, "is_arm", lambda: "neon" in features)
    monkeypatch.setattr(cpu.compiler, "has_bf16_products", lambda: "avx512_bf16" in features)
    monkeypatch.setattr(cpu.matmul, "onednn_works", lambda _: True)


@pytest.mark.usefixtures("cpu_kernels")
@pytest.mark.parametrize(
    ("features", "stored", "expected"),
    [
        (ZEN_3, torch.bfloat16, "int16"),
        (ICE_LAKE, torch.bfloat16, "int16"),
        (COOPER_LAKE, torch.bfloat16, "int16"),
        (ZEN_5, torch.bfloat16, "bf16"),
        (ZEN_5, torch.float16, "int16"),
        (ZEN_5, torch.float32, "fp32"),
        (WITH_AMX, torch.float32, "fp32"),
    ],
)
def test_on_x86_the_instruction_set_chooses_and_no_timing(monkeypatch, features, stored, expected):
    pretend(monkeypatch, features)
    monkeypatch.setattr(devices, "matmul_rates", absent)
    compute = devices.choose_compute("cpu", "auto", stored)
    assert (compute.precision, compute.matmul) == (expected, "native")


@pytest.mark.usefixtures("cpu_kernels")
@pytest.mark.parametrize(
    ("features", "onednn_in_bf16", "expected"),
    [
        (WITH_AMX, 6.0, ("bf16", "onednn")),
        (WITH_AMX, 2.0, ("int16", "native")),  # as where the system does not allow AMX
        (ARM_WITH_BF16, 3.0, ("bf16", "onednn")),
        (ARM_WITH_BF16, 1.1, ("fp32", "native")),
        (ARM, 3.0, ("fp32", "native")),
    ],
)
def test_a_matrix_unit_is_used_if_it_is_timed_clearly_faster(
    monkeypatch, features, onednn_in_bf16, expected
):
    def rates(_, precision, names):
        known = {("bf16", "onednn"): onednn_in_bf16, ("int16", "native"): 1.8}
        return {name: known.get((precision, name), 1.0) for name in names}

    pretend(monkeypatch, features)
    monkeypatch.setattr(devices, "matmul_rates", rates)
    compute = devices.choose_compute("cpu", "auto", torch.bfloat16)
    assert (compute.precision, compute.matmul) == expected


@pytest.mark.usefixtures("cpu_kernels")
@pytest.mark.parametrize(("features", "expected"), [(ZEN_5, "int16"), (ARM_WITH_BF16, "fp32")])
def test_full_tuning_is_finer_than_bf16_which_would_undo_its_small_updates(
    monkeypatch, features, expected
):
    pretend(monkeypatch, features)
    assert devices.choose_compute("cpu", "auto", torch.bfloat16, is_full=True).precision == expected


def test_int16_is_refused_where_it_cannot_run_and_auto_does_without(monkeypatch):
    assert devices.choose_compute("cpu", "auto", torch.float16, "torch").precision == "fp32"
    monkeypatch.setattr(devices, "objection", lambda: "Numba is broken")
    with pytest.raises(ConfigError, match=r"(?s)Numba is broken.*pip install -U numba"):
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
    monkeypatch.setattr(cpu.matmul, "objection", lambda: "Numba is broken")
    timings = [{"torch": 1.0, "onednn": rate}]
    monkeypatch.setattr(devices, "_time_matmuls", lambda *_: timings.pop())
    assert [chosen_matmul("auto") for _ in range(2)] == [expected] * 2
