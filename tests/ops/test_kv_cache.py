import pytest
import torch

from tests import tiny
from tests.ops.test_attention import by_definition
from tunesmith.ops.attention import AttentionSpec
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

    cache = KVCache([4, 3], common=2, new=1, device=device)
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


def test_and_so_on_an_accelerator(accelerator):
    assert_decodes_large_scores(torch.device(accelerator), torch.float16)
