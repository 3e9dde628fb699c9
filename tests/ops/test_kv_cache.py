import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.ops.test_attention import by_definition
from tunesmith.backends.cpu import kernels
from tunesmith.ops.attention import AttentionSpec
from tunesmith.ops.kernels import REFERENCE
from tunesmith.ops.kv_cache import KVCache
from tunesmith.ops.pack import Pack


def assert_decodes_large_scores(device, dtype):
    """Qwen2's first layer has a bias of hundreds on q and k, so that q @ k is past fp16's range."""
    torch.manual_seed(0)
    prompts = [tiny.sequence([5, 6, 7, 8]), tiny.sequence([5, 6, 9])]
    pack, spec = Pack.of(prompts), AttentionSpec(64**-0.5)
    q, k, v = (torch.randn(len(pack.ids) + 2, heads, 64) for heads in (4, 2, 2))
    q[..., 0], k[..., 0] = 300, 400
    q, k, v = (x.to(dtype) for x in (q, k, v))

    cache = KVCache([4, 3], common=2, new=1, device=device, kernel=REFERENCE.attention)
    cache.begin_prefill(pack.to(device))
    cache.fill("layer", k[:-2].to(device), v[:-2].to(device), spec)
    cache.begin_step([10, 11])
    with torch.autocast(device.type, dtype):
        found = cache.attend("layer", *(x[-2:].to(device) for x in (q, k, v)), spec)

    for row, lineage in enumerate(pack.lineage.split(pack.lengths)):
        seen = [*lineage.tolist(), row - 2]
        expected = by_definition(
            q[seen[-1:]].double(), k[seen].double(), v[seen].double(), 1 / 8, None
        )
        torch.testing.assert_close(found[row].cpu().double(), expected[0], atol=0.03, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_beyond_16_bits_are_decoded_rightly(dtype):
    assert_decodes_large_scores(torch.device("cpu"), dtype)


@pytest.mark.usefixtures("cpu_kernels")
@given(
    tails=st.lists(st.lists(st.integers(0, 1), max_size=5), min_size=1, max_size=8),
    in_a_pack=st.integers(1, 8),
    leaving=st.lists(st.integers(0, 7), min_size=3, max_size=3),
)
def test_rows_that_share_slots_decode_as_if_alone_when_others_leave(tails, in_a_pack, leaving):
    torch.manual_seed(0)
    rows, spec = sorted([1, *tail] for tail in tails), AttentionSpec(0.25)
    table = torch.randn(3, 11, 9, 2, 16)  # of queries, keys and values, by token and position
    prompts = list(map(tiny.sequence, rows))
    common = prompts[0].shared_with(prompts[-1])
    cache = KVCache(list(map(len, rows)), common, 3, torch.device("cpu"), kernels.attention)
    for first in range(0, len(rows), in_a_pack):
        cache.begin_prefill(pack := Pack.of(prompts[first : first + in_a_pack]))
        cache.fill("layer", *table[1:, pack.ids, pack.positions], spec)

    for leaver in leaving:
        rows = [[*row, 2 + number] for number, row in enumerate(rows)]
        ids, positions = cache.begin_step([row[-1] for row in rows])
        found = cache.attend("layer", *table[:, ids, positions], spec)
        for row, output in zip(rows, found, strict=True):
            q, k, v = table[:, row, range(len(row))]
            torch.testing.assert_close(output, by_definition(q[-1:], k, v, 0.25, None)[0])
        going = [number != leaver or len(rows) == 1 for number in range(len(rows))]
        rows = [rows[number] for number in cache.keep(going)]


def test_large_scores_are_decoded_rightly_on_an_accelerator(accelerator):
    assert_decodes_large_scores(torch.device(accelerator), torch.float16)
