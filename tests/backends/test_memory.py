import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tunesmith.backends import BACKENDS, HOST, memory


def test_a_failed_backward_pass_lets_go_of_its_tensors():
    def fail():
        hidden = torch.ones(3, requires_grad=True).exp()
        waiting, failing = hidden.sin(), hidden.cos()
        failing.register_hook(lambda _: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(RuntimeError) as caught:
            (waiting + failing).sum().backward()
        assert memory.is_out_of_memory(caught.value)
        return weakref.ref(hidden.untyped_storage())

    saved = fail()
    HOST.release()
    assert saved() is not None, "torch now does this itself, so the empty backward pass can go"
    HOST.release(after_failure=True)
    assert saved() is None


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.ones(2) @ torch.ones(3)
    assert not memory.is_out_of_memory(caught.value)


@pytest.mark.parametrize(("available", "expected"), [(3, 3), (14, 8)])
def test_a_mac_s_gpu_has_no_more_room_than_the_system_has_left(monkeypatch, available, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=available))
    monkeypatch.setattr(memory, "_container_room", list)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 2)
    assert BACKENDS["mps"].free_bytes() == expected


def test_a_mac_s_cache_is_emptied_when_it_has_grown_but_not_at_every_pass(monkeypatch):
    embedding, emptied = torch.nn.Identity(), []
    BACKENDS["mps"].limit_cache(embedding, lambda: 2**40)
    for held in (0, 2**41, 2**41, 2**41, 2**42):
        monkeypatch.setattr(torch.mps, "driver_allocated_memory", Mock(return_value=held))
        monkeypatch.setattr(torch.mps, "empty_cache", empty_cache := Mock())
        embedding(None)
        emptied.append(empty_cache.called)
    assert emptied == [False, True, False, False, True]
