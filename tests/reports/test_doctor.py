import json
import os
import platform

import huggingface_hub
import pytest
import torch

import tunesmith
from tunesmith.backends import HOST, installation
from tunesmith.backends.devices import choose_backend
from tunesmith.cli import main
from tunesmith.errors import ConfigError


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def program(tmp_path, monkeypatch):
    def install(name, output):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


def finding(subject):
    diagnosis = tunesmith.doctor()
    return diagnosis.ok, next(f for f in diagnosis.findings if f.subject == subject)


def test_a_sound_machine_is_described(capsys):
    assert main(["doctor", "--json"]) == 0
    found = {f["subject"]: f for f in json.loads(capsys.readouterr().out)["findings"]}
    assert found.keys() >= {"libraries", "cpu", "memory", "disk", "bitsandbytes", "Hub"}
    assert "matches stock transformers" in found["cpu"]["detail"]


@pytest.fixture
def idle(program, monkeypatch):
    """Puts a GPU, as nvidia-smi describes it, beside a torch that cannot use it."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0+cpu"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda line: program("nvidia-smi", line)


def test_a_cpu_only_torch_beside_a_gpu(idle):
    idle("Tesla T4, 7.5, 580.82.07")
    ok, found = finding("torch")
    assert (ok, found.detail) == (False, "this build of torch is CPU-only, so the Tesla T4 is idle")
    assert found.remedy.endswith(
        "pip install torch==2.13.0+cu130 --index-url https://download.pytorch.org/whl/cu130"
    )


@pytest.mark.parametrize(
    ("line", "build", "needs_a_driver"),
    [
        ("Tesla T4, 7.5, 550.54.15", "cu126", False),
        ("NVIDIA GeForce GTX 1080, 6.1, 581.29", "cu126", False),
        ("NVIDIA GeForce RTX 5090, 12.0, 572.16", "cu130", True),
        ("NVIDIA GB10, [N/A], 580.95.05\nNVIDIA GB10, [N/A], 580.95.05", "cu130", False),
    ],
)
def test_the_build_to_install_suits_the_gpu_and_its_driver(idle, line, build, needs_a_driver):
    idle(line)
    remedy = installation.idle_gpu().remedy
    assert f"torch==2.13.0+{build} " in remedy
    assert ("Update the NVIDIA driver" in remedy) == needs_a_driver


def test_a_run_warns_of_an_idle_gpu_unless_the_cpu_was_meant(idle, train, monkeypatch):
    def log_of(name, device):
        return (train(name, device=device, max_steps=1).path / "run.log").read_text()

    idle("Tesla T4, 7.5, 580.82.07")
    assert log_of("auto", "auto").count("pip install torch==") == 1
    assert "Tesla T4" not in log_of("asked", "cpu")
    with pytest.raises(ConfigError, match=r"Tesla T4 is idle.\n.*pip install torch=="):
        train(device="cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Tesla T4" not in log_of("hidden", "auto")


@pytest.mark.parametrize(
    ("capability", "built", "build"),
    [
        ((6, 0), "sm_75 sm_80 sm_120 compute_120", "cu126"),  # a P100
        ((12, 0), "sm_50 sm_80 sm_86 sm_90", "cu130"),  # an RTX 5090
        ((8, 0), "sm_86 sm_90a", "cu130"),
        ((8, 9), "sm_75 sm_80 sm_86 sm_90", None),
        ((12, 0), "sm_90 compute_90", None),
        ((10, 3), "sm_100f", None),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_not_used(
    idle, monkeypatch, capability, built, build
):
    idle("A card, 0, 580.82.07")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    assert (choose_backend("auto") is HOST) == bool(build)
    if build:
        with pytest.raises(ConfigError, match=rf"no kernels for the card.\n.*\+{build} "):
            choose_backend("cuda")


@pytest.mark.parametrize(
    ("vendor", "address", "memory", "expected"),
    [
        ("0x1002", "0000:03:00.0", 2**34, "the AMD GPU is idle.\nInstall torch's ROCm build"),
        ("0x8086", "0000:03:00.0", 0, "cannot use Intel's GPUs"),
        ("0x1002", "0000:c5:00.0", 2**29, None),  # inside a Ryzen
        ("0x8086", "0000:00:02.0", 0, None),  # inside a Core
    ],
)
def test_another_makers_card_is_not_left_idle_in_silence(
    idle, monkeypatch, tmp_path, told, vendor, address, memory, expected
):
    idle("")
    (device := tmp_path / address).mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    if memory:
        (device / "mem_info_vram_total").write_text(f"{memory}\n")
    (tmp_path / "card1").mkdir()
    (tmp_path / "card1" / "device").symlink_to(device)
    monkeypatch.setattr(installation, "_CARDS", tmp_path)
    assert choose_backend("auto") is HOST
    assert expected in told.text if expected else not told.text


def test_an_x86_python_on_apple_silicon(program, monkeypatch):
    program("sysctl", "1")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert "arm64 Python" in finding("Python")[1].remedy


def test_a_device_that_computes_wrong_numbers(monkeypatch):
    def wrong(x, weight, _):
        return x @ weight.T * 1.01

    monkeypatch.setattr(HOST, "matmul", lambda *_: wrong)
    monkeypatch.setattr("tunesmith.backends.cpu.cpu_features", dict)
    ok, found = finding("cpu")
    assert not ok
    assert "gradients differ" in found.detail


def test_a_hub_that_does_not_answer(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("refused")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", refuse)
    assert "HTTPS_PROXY" in finding("Hub")[1].remedy
