"""Sinks and soft-capping on a GPU: one fused call in each layer, with the stock gradients."""

import copy

import pytest
import torch

from tests import tiny
from tests.simulated.counts import counted
from tunesmith.backends.devices import choose_compute
from tunesmith.backends.kernels import choose_kernels
from tunesmith.models.forward.base import sizes_of
from tunesmith.models.forward.packed import Fusion, PackedForward
from tunesmith.ops.kernels import Kernels
from tunesmith.ops.pack import Pack

FAMILIES = ["gpt_oss", "gemma2"]


@pytest.fixture
def on_gpu(cuda, monkeypatch):
    """Gives a model's fast path on the GPU, with the attention kernel that its trial chooses."""
    monkeypatch.setattr("tunesmith.ops.kernels.Sizes.operations", ["attention"])

    def forward(model, precision):
        compute = choose_compute(cuda, precision, None)
        chosen = choose_kernels(compute.backend, compute.dtype, sizes_of(model.config))
        assert "attention" in chosen.names
        fusion = Fusion(kernels=Kernels(chosen.attention))
        return PackedForward(copy.deepcopy(model).to(compute.device), compute, fusion)

    return forward


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_stock_transformers(on_gpu, family):
    model, sequences = tiny.random_model(family, head_dim=16).requires_grad_(), tiny.sequences()
    ours = on_gpu(model, "fp32")
    ours(Pack.of(sequences).to(ours.compute.device)).cross_entropy().backward()
    model.set_attn_implementation("eager")
    for sequence in sequences:
        ids, trained = torch.tensor(sequence.ids).long(), torch.tensor(sequence.trained)
        logits = model(input_ids=ids[None]).logits[0, :-1]
        losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        losses[trained[1:]].sum().backward()
    for name, weight in model.named_parameters():
        found = ours.model.get_parameter(name).grad.cpu()
        assert (found - weight.grad).norm() <= 1e-4 * weight.grad.norm() + 1e-5, name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_makes_one_fused_call_and_keeps_no_scores(card, on_gpu, family):
    ours = on_gpu(tiny.random_model(family, head_dim=16).requires_grad_(), "auto")
    peaks = []
    for length in (128, 256, 512):
        rows = [tiny.sequence([first, *[5] * (length - 1)]) for first in (3, 4)]
        pack = Pack.of(rows).to(ours.compute.device)
        with counted() as counts:
            ours(pack).cross_entropy().backward()
        calls = sum(n for site, n in counts.launches.items() if "attention" in site.operation)
        assert calls == 2 * ours.config.num_hidden_layers  # forwards and backwards
        assert not [
            site for site in counts.host_waits if "attention" in site.line or "flex" in site.line
        ]
        ours.model.zero_grad()
        peaks.append(counts.peak_bytes)
    assert peaks[2] - peaks[1] <= 2.1 * (peaks[1] - peaks[0])  # scores would make it 4 times
