"""The simulated card's graphs replay and refuse as real ones do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from tests.simulated.counts import counted
from tests.simulated.graphs import StaleBufferError
from tests.simulated.streams import CaptureError

pytestmark = pytest.mark.usefixtures("card", "cuda")


@contextmanager
def capturing(**options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(**options)
        try:
            yield graph
        finally:
            graph.capture_end()


def test_a_capture_computes_nothing_and_a_replay_is_one_launch_on_the_same_buffers():
    x, total, scale = torch.ones(4, device="cuda"), torch.zeros(2, device="cuda"), torch.tensor(3.0)
    with capturing() as graph:
        y = (x * scale + torch.arange(4, device="cuda"))[2:]
        total += y
    assert total.tolist() == [0, 0]
    assert y.isnan().all()

    scale += 100  # a kernel got it by value
    for value, expected in [(1, [5, 6]), (2, [13, 15])]:
        x.fill_(value)
        with counted() as counts:
            graph.replay()
        assert [site.operation for site in counts.launches.elements()] == ["graph"]
        assert total.tolist() == expected
    assert y.tolist() == [8, 9]


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda x: x.sum().item(), "the host waits"),
        (lambda x: x.tolist(), "the host waits"),
        (lambda x: x[x > 0], "the host waits"),
        (lambda x: torch.cuda.synchronize(), "the host waits"),
        (lambda x: x.cpu(), "pageable"),
        (lambda x: x.copy_(torch.ones(4), non_blocking=True), "pageable"),
        (lambda x: torch.tensor([1.0], device="cuda"), "pageable"),
    ],
)
def test_a_wait_or_a_copy_from_pageable_memory_breaks_a_capture_for_good(work, reason):
    x = torch.ones(4, device="cuda")
    with pytest.raises(CaptureError, match=f"failed earlier.*{reason}"), capturing() as graph:  # noqa: SIM117
        with pytest.raises(CaptureError, match=reason):
            work(x)
    with pytest.raises(CaptureError, match="cannot be replayed"):
        graph.replay()


@pytest.mark.parametrize("change", ["freed", "moved"])
def test_a_replay_is_refused_once_a_buffer_has_gone(change):
    x = torch.ones(4, device="cuda")
    with capturing() as graph:
        x.exp()
    graph.replay()
    if change == "freed":
        x.data = x.clone()
    else:
        x.resize_(10_000)
    with pytest.raises(StaleBufferError, match=change):
        graph.replay()


def test_another_threads_wait_breaks_a_capture_only_in_the_global_mode():
    x = torch.ones(4, device="cuda")
    with ThreadPoolExecutor(1) as other:
        with capturing(capture_error_mode="thread_local"):
            assert other.submit(x.tolist).result() == [1] * 4
        with pytest.raises(CaptureError), capturing():
            other.submit(x.tolist).exception()


def test_a_pool_is_shared_and_ends_with_its_graphs():
    x, pool, graphs = torch.ones(1000, device="cuda"), torch.cuda.graph_pool_handle(), []
    before = torch.cuda.memory_allocated()
    for _ in range(2):
        with capturing(pool=pool) as graph:
            x.copy_(x.exp())
        graphs.append(graph)
    assert torch.cuda.memory_allocated() == before + 4000
    del graph, graphs
    assert torch.cuda.memory_allocated() == before
    with pytest.raises(CaptureError, match="gone"), capturing(pool=pool):
        pass
