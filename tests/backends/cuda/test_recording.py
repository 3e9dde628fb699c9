"""The recorder of CUDA graphs, on the simulated card or a real one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from tunesmith.backends import BACKENDS
from tunesmith.backends.base import NotRecordableError


@pytest.fixture
def record(cuda):
    with torch.no_grad():
        yield BACKENDS[cuda].recorder()


def test_steps_of_any_size_replay_in_any_order(record, cuda):
    inputs = [torch.zeros(rows, 8, device=cuda) for rows in (4, 64, 1)]
    replays = [record(lambda x=x: (x @ x.T).sum(1) + 1) for x in inputs]
    for value, n in enumerate([2, 0, 1, 0], 1):
        inputs[n].fill_(value)
        assert replays[n]().tolist() == [8 * len(inputs[n]) * value**2 + 1] * len(inputs[n])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x + torch.bincount(x.long().cpu()).tolist()[1],
        lambda x: x * torch.tensor([2.0], device=x.device),
    ],
    ids=["item", "mask", "cpu", "upload"],
)
def test_a_step_that_waits_is_refused_before_any_capture(record, cuda, step):
    x, was_captured = torch.ones(4, device=cuda), []

    def noted():
        was_captured.append(torch.cuda.is_current_stream_capturing())
        return step(x)

    with pytest.raises(NotRecordableError, match="waits"):
        record(noted)
    assert was_captured == [False]
    assert torch.cuda.get_sync_debug_mode() == 0
    assert record(x.neg)().tolist() == [-1] * 4


def test_other_threads_may_use_the_gpu_and_wait_meanwhile(record, cuda):
    x = torch.ones(4, device=cuda)

    def step():
        assert other.submit(lambda: torch.ones(2).to(cuda).tolist()).result() == [1, 1]
        return x + 1

    with ThreadPoolExecutor(1) as other:
        assert record(step)().tolist() == [2] * 4


def test_autocasts_cached_weights_neither_enter_nor_leave_a_graph(record, cuda):
    x, weight = torch.ones(1, 8, device=cuda), torch.ones(1, 8, device=cuda, requires_grad=True)

    def step():
        with torch.autocast(cuda, torch.float16):
            return F.linear(x, weight)

    for is_cached_before in (True, False):
        with torch.autocast(cuda, torch.float16):
            weight.fill_(1)
            if is_cached_before:
                step()
            replay = record(step)
            assert step().item() == 8
        weight.fill_(2)
        assert replay().item() == 16


def test_a_step_that_fails_in_its_capture_leaves_the_gpu_usable(record, cuda):
    x, stream = torch.ones(4, device=cuda), torch.cuda.current_stream()

    def step():
        y = x + 1
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        return y

    with pytest.raises(torch.OutOfMemoryError):
        record(step)
    assert torch.cuda.current_stream() == stream
    assert record(x.neg)().tolist() == [-1] * 4
