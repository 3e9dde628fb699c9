"""Hybrids on flash-linear-attention itself: on a GPU, or in Triton's interpreter."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests import families, tiny
from tests.inference.test_on_gpus import engine_of, launches_of, tickets_of, warnings_in, written
from tests.simulated.counts import counted
from tunesmith.backends import BACKENDS
from tunesmith.backends import kernels as choice
from tunesmith.backends.cuda import recurrence
from tunesmith.backends.devices import choose_compute
from tunesmith.models.build import build_model
from tunesmith.models.forward import probe
from tunesmith.models.forward.packed import Fusion, PackedForward
from tunesmith.models.forward.rehearsal import Recipe
from tunesmith.ops.kernels import Kernels, Sizes
from tunesmith.ops.pack import Pack
from tunesmith.ops.recurrence import Pieces

SIZES = Sizes(64, 24, 2, 1, 8, 8, 70, (1, 2, 16, 16), convolution=4)
KERNELS = Kernels(delta_rule=recurrence.delta_rule, convolution=recurrence.convolution)
SMALL = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_hidden_layers": 2}
SMALL |= {"layer_types": ["linear_attention", "full_attention"]}


@pytest.fixture
def half(cuda):
    if sys.platform != "linux":
        pytest.skip("flash-linear-attention is installed only on Linux")
    return choose_compute(cuda, "auto", torch.bfloat16)


def qwen3_5():
    model = families.build("qwen3_5", **SMALL)
    with torch.no_grad():  # or the state would fade within a few tokens
        model.model.language_model.layers[0].linear_attn.A_log.fill_(-3)
    return model


def rows_of(count, shared, own):
    ids = np.random.default_rng(0).integers(4, 300, (count + 1, max(shared, own + count)))
    return [tiny.sequence([*ids[-1, :shared], *ids[n, : own + n]]) for n in range(count)]


@pytest.mark.parametrize(
    ("operation", "sizes"),
    [("delta_rule", SIZES), ("convolution", SIZES), ("convolution", replace(SIZES, delta_rule=()))],
)
def test_the_kernels_pass_their_checks(half, operation, sizes):
    kernel = getattr(recurrence, operation)
    error = choice.error_of(operation, kernel, half.device, half.dtype, sizes)
    assert error <= choice.TOLERANCE[half.dtype]


@pytest.mark.parametrize("fault", ["lengths", "states", "gradient of the keys", None])
def test_a_library_that_is_wrong_in_large_chunks_is_used_in_small_ones(half, monkeypatch, fault):
    """Some releases of Triton have miscompiled its gradient of the keys, on an H100."""
    from fla.ops import gated_delta_rule as fla

    def stand_in(q, k, v, *, g, beta, initial_state, cu_seqlens, chunk_size, **_):
        lengths, wrong = tuple(cu_seqlens.diff().tolist()), fault if chunk_size == 64 else None
        lengths = (*lengths[1:], lengths[0]) if wrong == "lengths" else lengths
        k = k * 0.9 + k.detach() * 0.1 if wrong == "gradient of the keys" else k
        if wrong == "states" and initial_state is not None:
            initial_state = initial_state * 0
        inputs = (x[0].float() for x in (q, k, v, g, beta))
        output, last = recurrence.delta_rule(*inputs, Pieces(lengths, initial_state))
        return output[None].to(v.dtype), last

    cuda = BACKENDS["cuda"]
    offered = [one for one in cuda.kernels(half.dtype, SIZES) if one.operation == "delta_rule"]
    monkeypatch.setattr(fla, "chunk_gated_delta_rule", stand_in)
    monkeypatch.setattr(cuda, "kernels", lambda *_: offered)
    *failed, used = choice._check_all.__wrapped__(cuda, half.dtype, SIZES, False)
    assert ["the result is wrong" in check.fault for check in failed] == [True] * bool(fault)
    assert (used.fault, "small-chunk" in used.name) == (None, bool(fault))


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [64, 32])
def test_the_delta_rule_passes_its_check_with_heads_of_the_real_width(half, chunk):
    sizes = replace(SIZES, delta_rule=(1, 2, 128, 128))
    kernel = partial(recurrence.delta_rule, chunk=chunk)
    error = choice.error_of("delta_rule", kernel, half.device, half.dtype, sizes)
    assert error <= choice.TOLERANCE[half.dtype]


def test_gradients_are_as_near_to_stock_ones_in_fp32_as_stock_ones_in_half_precision(half):
    rows = [*rows_of(2, 70, 3), tiny.sequence([5, 6]), *rows_of(2, 2, 9)]

    def gradients(model, loss):
        loss.backward()
        mixer = model.model.language_model.layers[0].linear_attn
        return [weight.grad.cpu() for weight in mixer.parameters()]

    exact, rounded, model = qwen3_5(), qwen3_5(), qwen3_5().to(half.device)
    count = sum(len(row) - 1 for row in rows)
    expected = gradients(exact, tiny.stock_loss(exact, rows) * count)
    with torch.autocast("cpu", half.dtype):
        loss = tiny.stock_loss(rounded, rows) * count
    usual = gradients(rounded, loss)
    forward = PackedForward(model, half, Fusion(kernels=KERNELS))
    found = gradients(model, forward(Pack.of(rows).to(half.device)).cross_entropy())
    for ours, theirs, right in zip(found, usual, expected, strict=True):
        assert (ours - right).norm() <= 2 * (theirs - right).norm() + 0.005 * right.norm()


@pytest.mark.parametrize(("shared", "calls"), [(3, 1), (40, 2)])
def test_a_layer_makes_one_call_for_any_number_of_sequences_and_one_for_a_long_prefix(
    card, half, shared, calls
):
    model = qwen3_5().to(half.device)
    forward, launches = PackedForward(model, half, Fusion(kernels=KERNELS)), []
    mixer = model.model.language_model.layers[0].linear_attn
    for count in (2, 4):
        pack = Pack.of(rows_of(count, shared, 4)).to(half.device)
        hidden = torch.randn(1, len(pack.ids), 64).to(half.device).requires_grad_()
        model.zero_grad()
        recurrence._indices.cache_clear()
        with counted() as counts:
            with forward.compute.autocast():
                output = mixer(hidden, pack=pack, kv_cache=None)
            output.backward(output.detach())
        assert not counts.host_waits
        scans = [n for site, n in counts.launches.items() if "bwd_kernel_dhu" in site.operation]
        assert sum(scans) == calls
        launches.append(counts.launches.total())
    assert launches[0] == launches[1] <= 125 + 35 * calls


def test_transformers_calls_no_kernel_of_its_own_accord(card, half):
    model = build_model(qwen3_5().config, half.dtype).to(half.device)
    with counted() as counts:
        model(input_ids=torch.arange(9)[None].to(half.device), use_cache=False)
    assert counts.launches
    assert not [site for site in counts.launches if "kernel" in site.operation]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_the_library_is_not_even_imported(tmp_path):
    (tmp_path / "fla.py").write_text("raise SystemExit('imported')")
    code = "from transformers import Qwen3NextConfig; from tunesmith.models import build;"
    code += "build.build_skeleton(Qwen3NextConfig(num_hidden_layers=1))"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_a_rehearsal_accepts_the_kernels_with_lora_checkpointing_and_decoding(half):
    config = qwen3_5().config
    found = probe.prove(config, half, Recipe(lora=True))
    assert (found.objection, found.fusion.has_kv_cache) == (None, True)
    assert "flash-linear-attention kernels for delta_rule, convolution" in str(found.fusion)


def test_decoding_takes_the_recurrent_kernel_in_a_graph(card, half, tmp_path, told, monkeypatch):
    monkeypatch.setattr(probe, "choose_kernels", lambda *_: replace(KERNELS, names={"": "FLA"}))
    monkeypatch.setattr(probe, "_compare", lambda *_: {})
    folder = families.save("qwen3_5", tmp_path, **SMALL)
    tickets = tickets_of(folder, [7, 7])
    steps = written(engine_of(folder, "cuda", half.precision), tickets)
    assert launches_of(steps[1])["fused_recurrent_gated_delta_rule_fwd_kernel"] == 1
    assert launches_of(steps[-1])["graph"] == 1
    assert not warnings_in(told)  # as there is if a replay differs from a plain step
