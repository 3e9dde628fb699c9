from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint

from tests import tiny
from tests.ops.test_attention import check, pack_of, prefill
from tunesmith.backends.cuda import flex
from tunesmith.backends.cuda.flex import Flex
from tunesmith.ops.attention import AttentionSpec
from tunesmith.ops.pack import Pack

HEADS = {"dims": (16, 16)}
LONG = [[0] * 300 + [1] * 140, [0] * 270 + [2] * 30, [3] * 20]  # some blocks are full, some empty


@pytest.fixture
def compiling(monkeypatch):
    """Gives `Flex` another `torch.compile`."""
    flex._compiled.cache_clear()
    yield partial(monkeypatch.setattr, torch, "compile")
    flex._compiled.cache_clear()


@pytest.mark.parametrize("window", [None, 290])
def test_soft_capping_on_cuda_follows_the_definition(cuda, window):
    kernel = Flex(torch.float16, 16)
    for pack, keys in ((prefill(), window and 6), (pack_of(LONG), window)):
        check(kernel, pack, keys, 1.5, device=cuda, dtype=torch.float16, **HEADS)
    assert flex._compiled.cache_info().currsize


def test_and_so_with_blocks_that_have_grown(card, cuda, monkeypatch):
    monkeypatch.setattr(flex, "_BLOCK", 2)
    for window in (None, 20):
        check(Flex(torch.float32, 16), Pack.of(tiny.sequences()), window, 1.5, device=cuda, **HEADS)


@pytest.mark.slow
def test_torch_compiles_it_once_for_all_packs_windows_and_caps(compiling, monkeypatch):
    """This is torch's own tracing and its own unfused operator, which a CPU can run."""
    counter = CompileCounterWithBackend("aot_eager")
    compiling(partial(torch.compile, backend=counter))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    kernel = Flex(torch.float32, 16)
    check(kernel, Pack.of(tiny.sequences()), None, 1.5, **HEADS)
    check(kernel, prefill(), 6, 2.5, **HEADS)
    check(partial(checkpoint, kernel, use_reentrant=False), pack_of(LONG), 200, 30.0, **HEADS)
    assert counter.frame_count == 1


def test_it_refuses_to_run_uncompiled(compiling):
    compiling(lambda function, **_: function)
    with pytest.raises(RuntimeError, match="switched off"):
        check(Flex(torch.float32, 16), prefill(), None, 1.5, **HEADS)


def test_the_tables_of_750000_tokens_take_64_bytes_a_token_and_list_only_what_is_seen():
    tokens = 750_000
    pack = pack_of([np.zeros(tokens)])
    full, local = (flex._Layout.of(pack, tokens, AttentionSpec(1, n, 1)) for n in (None, 4096))
    assert sum(table.nbytes for table in full.tables) <= 64 * tokens
    scored = [int(x.tables[0].sum() + x.tables[2].sum()) * x.block**2 for x in (full, local)]
    assert scored == pytest.approx([tokens**2 / 2, tokens * (4096 + 2 * local.block)], rel=0.01)
