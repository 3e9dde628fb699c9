import copy

import pytest
import torch
import transformers

from tests.simulated.counts import counted
from tunesmith.backends.devices import Compute, choose_compute
from tunesmith.backends.memory import CPU
from tunesmith.models.forward import tiny_config
from tunesmith.models.forward.base import sizes_of
from tunesmith.models.forward.packed import Fusion, PackedForward
from tunesmith.ops.kernels import Kernels
from tunesmith.ops.kv_cache import Prompt
from tunesmith.ops.pack import Pack

CHUNK = 6
MAVERICK = {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2}


def model_of(**changes):
    """Its chunks and its queries' scale both change several times within a test's sequences."""
    config = tiny_config.shrink(transformers.Llama4TextConfig(**changes))
    config.attention_chunk_size, config.floor_scale, config.attn_scale = CHUNK, 4, 0.5
    assert set(config.layer_types) == {"chunked_attention", "full_attention"}
    return tiny_config.lively_model(config)


def fast_path(model, compute, *operations):
    """With the device's first kernel for each of the `operations`."""
    offered = compute.backend.kernels(compute.dtype, sizes_of(model.config)) if operations else []
    kernels = {one.operation: one.load() for one in offered[::-1] if one.operation in operations}
    fusion = Fusion(frozenset({"mlp"}), Kernels(**kernels))
    return PackedForward(copy.deepcopy(model).to(compute.device), compute, fusion)


@pytest.mark.parametrize("changes", [{}, MAVERICK], ids=["scout", "maverick"])
def test_a_pack_has_the_gradients_of_stock_transformers(changes):
    stock, sequences = model_of(**changes).requires_grad_(), tiny_config.sequences()
    ours = fast_path(stock, Compute(CPU, "fp32"))
    ours(Pack.of(sequences)).cross_entropy().backward()
    for sequence in sequences:
        ids = torch.tensor(sequence.ids).long()[None]
        labels = ids.masked_fill(~torch.tensor(sequence.trained), -100)
        (stock(input_ids=ids, labels=labels).loss * sequence.targets).backward()
    for name, weight in stock.named_parameters():
        error = ours.model.get_parameter(name).grad - weight.grad
        assert error.norm() <= 1e-4 * weight.grad.norm(), name


def check_decoding(compute, *operations):
    """The second prompt finds a whole chunk and a half in the cache. Both go on into new chunks."""
    stock, ids = model_of(), tiny_config.sequences()[0].ids.tolist()
    with torch.no_grad():
        expected = stock(input_ids=torch.tensor([ids])).logits[0]
    ours, slots = fast_path(stock, compute, *operations), list(range(1, 25))
    cache, lengths = ours.new_cache(24, 2, 21), (9, 13)
    for lane, (length, known) in enumerate(zip(lengths, (0, 9), strict=True), 1):
        logits, _ = ours.prefill([Prompt(ids[:length], slots[:length], known, lane)], cache)
        torch.testing.assert_close(logits[0].cpu(), expected[length - 1], atol=1e-4, rtol=0)
    cache.table[1:] = torch.tensor(slots[:21]).to(compute.device)
    for step in range(8):
        positions = torch.tensor(lengths) + step
        inputs = (torch.tensor(ids)[positions], torch.tensor([1, 2]), positions)
        tokens, lanes, places = (x.to(compute.device) for x in inputs)
        cache.begin_step(lanes, places, 21)
        logits = ours.decode(tokens, places, cache)
        torch.testing.assert_close(logits.cpu(), expected[positions], atol=1e-4, rtol=0)


def test_decoding_has_the_logits_of_stock_transformers():
    check_decoding(Compute(CPU, "fp32"))


def test_and_so_on_the_cpus_kernels(cpu_kernels):
    check_decoding(Compute(CPU, "fp32"), "attention", "paged_attention")


@pytest.mark.slow
def test_and_so_on_an_accelerator(accelerator):
    check_decoding(choose_compute(accelerator, "fp32", None), "attention", "paged_attention")


def test_a_layer_makes_one_attention_call_and_never_waits(card, cuda):
    ours = fast_path(model_of(), choose_compute(cuda, "auto", None), "attention", "experts")
    pack = Pack.of(tiny_config.sequences()).to(ours.compute.device)
    with counted() as counts, torch.no_grad():
        ours(pack)
    calls = sum(n for site, n in counts.launches.items() if "attention" in site.operation)
    assert calls == ours.config.num_hidden_layers
    assert not counts.host_waits
