"""pytest's `--simulate CARD` and `--on-device`, and the fixtures of tests that need a device.

It imports torch late, since Triton reads `TRITON_INTERPRET` when it is first imported.
"""

import os
import re
import sys

import pytest

from tests.simulated.cards import CARDS

FIXTURES = ("accelerator", "cuda", "card")
# Triton's kernels are interpreted in these folders' tests, and with `--interpret` in all.
INTERPRETED = {"backends", "models", "simulated"}
_ASKS_FOR_A_DEVICE = re.compile(rf"(def \w+|usefixtures)\([^)]*\b({'|'.join(FIXTURES)})\b")


def pytest_addoption(parser):
    parser.addoption(
        "--simulate", choices=list(CARDS), help="run only the device tests, on this simulated card"
    )
    parser.addoption(
        "--interpret", action="store_true", help="interpret Triton's kernels in whole runs too"
    )
    parser.addoption(
        "--on-device", action="store_true", help="run only the device tests, on this machine's GPU"
    )


def pytest_load_initial_conftests(early_config):
    if early_config.known_args_namespace.simulate:
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ["TUNESMITH_KERNELS"] = "fused"  # to time an interpreter would tell nothing
        os.environ["TORCH_COMPILE_DISABLE"] = "1"  # bitsandbytes compiles its CPU fallbacks


def pytest_ignore_collect(collection_path, config):
    """To import every test file would take longer than the device tests do."""
    if (config.option.on_device or _card(config)) and collection_path.match("test_*.py"):
        return not _ASKS_FOR_A_DEVICE.search(collection_path.read_text("utf-8")) or None
    return None


def pytest_collection_finish(session):
    """Install the card only now, so that what the tests import has seen no GPU as it loaded."""
    if card := _card(session.config):
        from tests.simulated import runtime
        from tunesmith.backends import BACKENDS

        runtime.install(card)
        BACKENDS[card.kind].timed_matmul = (64, 64, 64)  # a GPU's would take this CPU minutes


def pytest_generate_tests(metafunc):
    if "accelerator" in metafunc.fixturenames:
        card = _card(metafunc.config)
        metafunc.parametrize("accelerator", [card.kind] if card else ["cuda", "mps"], indirect=True)


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.name != "test_cards.py")  # the longest starts first
    if (card := _card(config)) or config.option.on_device:

        def suits(item):
            asked = set(FIXTURES).intersection(item.fixturenames)
            if not card:
                return asked and "card" not in asked
            return asked and (card.kind == "cuda" or "cuda" not in asked)

        config.hook.pytest_deselected(items=[item for item in items if not suits(item)])
        items[:] = filter(suits, items)


def pytest_runtest_setup(item):
    if launches := sys.modules.get("tests.simulated.triton_launches"):
        folder = item.path.relative_to(item.config.rootpath).parts[1]
        launches.interprets = item.config.option.interpret or folder in INTERPRETED


@pytest.fixture
def accelerator(request):
    """The name of each kind of device that is here, real or simulated."""
    return _present(request.param)


@pytest.fixture
def cuda():
    """The name "cuda", where there is such a device, real or simulated."""
    return _present("cuda")


@pytest.fixture
def card(request):
    """The simulated `Card`, for a test that counts the device's work or changes its memory."""
    return _card(request.config) or pytest.skip("runs under --simulate")


def _card(config):
    return CARDS.get(config.getoption("simulate"))


def _present(kind):
    import torch

    if not getattr(torch, kind).is_available():
        pytest.skip(f"no {kind} device; runs under --simulate")
    return kind
