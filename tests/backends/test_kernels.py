"""A kernel that is wrong, broken or slow on the user's device is never used."""

import itertools

import pytest
import torch

from tunesmith.backends import BACKENDS
from tunesmith.backends import kernels as choice
from tunesmith.backends.base import Candidate
from tunesmith.errors import ConfigError
from tunesmith.ops.kernels import REFERENCE, Sizes
from tunesmith.ops.rowwise import rotate

CUDA = BACKENDS["cuda"]
SIZES = Sizes(16, 24, 2, 1, 8, 8, 70)


@pytest.fixture
def choose(cuda, monkeypatch, tmp_path):
    """Chooses as a new process would, with `kernel` as the only candidate, for RoPE."""
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path))
    monkeypatch.setenv("TUNESMITH_KERNELS", "auto")
    monkeypatch.setattr(CUDA, "timed_tokens", 72)

    def run(kernel, seconds=(2, 1)):
        """On the clock, the reference takes the first of `seconds` and the kernel the second."""
        ticks = itertools.cycle([0, seconds[0], 0, seconds[1]])
        monkeypatch.setattr("tunesmith.backends.base.perf_counter", lambda: next(ticks))
        monkeypatch.setattr(
            CUDA, "kernels", lambda *_: [Candidate("rope", "trial", lambda: kernel)]
        )
        choice._check_all.cache_clear()
        return choice.choose_kernels(CUDA, torch.float32, SIZES)

    yield run
    choice._check_all.cache_clear()


def sound(*arguments):
    return rotate(*arguments)


def test_a_right_and_faster_kernel_is_used_and_named(choose):
    kernels = choose(sound)
    assert (kernels.rope, kernels.names) == (sound, {"rope": "trial"})


def test_a_slower_kernel_is_not(choose):
    assert choose(sound, seconds=(1, 2)) == REFERENCE


def test_a_kernel_that_is_wrong_only_going_backward_is_not(choose, told):
    assert choose(lambda q, k, cos, sin, _: rotate(q, k, cos, sin, 1.0)) == REFERENCE
    assert "The trial kernel is not used for rope: the result is wrong by" in told.text


def test_a_kernel_that_gives_nan_is_not(choose):
    assert choose(lambda *given: tuple(x * torch.nan for x in rotate(*given))) == REFERENCE


def test_a_kernel_that_fails_is_tried_again_by_the_next_process(choose, told):
    def broken(*_):
        raise RuntimeError("no compiler")

    assert choose(broken) == REFERENCE
    assert "no compiler" in told.text
    assert choose(sound).rope is sound


def test_a_timing_is_kept_and_a_check_is_not(choose):
    choose(sound)
    assert choose(sound, seconds=(1, 2)).rope is sound
    assert choose(lambda q, k, *_: (q * 1, k * 1)) == REFERENCE


def test_the_variable_switches_kernels_off_or_is_refused(cuda, monkeypatch):
    monkeypatch.setenv("TUNESMITH_KERNELS", "reference")
    assert choice.choose_kernels(CUDA, torch.float32, SIZES) == REFERENCE
    monkeypatch.setenv("TUNESMITH_KERNELS", "off")
    with pytest.raises(ConfigError, match="auto, fused, reference"):
        choice.choose_kernels(CUDA, torch.float32, SIZES)
