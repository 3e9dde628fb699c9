from contextlib import ExitStack

import pytest
import torch

from tests import families, tiny
from tunesmith.backends import HOST
from tunesmith.models.structure import decoder_layers
from tunesmith.models.tiling import Tiling, mlps_of

# One family for each way in which a layer calls its MLPs.
KINDS = ["llama", "gpt2", "gpt_oss", "llama4", "gemma4_moe", "granite4", "nemotron_h", "glm4_moe"]


@pytest.mark.parametrize("name", KINDS)
def test_tiles_give_stock_gradients_and_keep_only_their_inputs(name):
    tiny.require("transformers", "5.27", "lacks some of these families")
    stock, model, ids = families.build(name), families.build(name), torch.arange(5, 22)[None]
    layers, saved = decoder_layers(model), []

    def watched(forward):
        def run(*args):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x: saved.append(x.shape) or x, lambda x: x
            ):
                return forward(*args)

        return run

    with ExitStack() as tiled:
        for layer in layers:
            tiled.enter_context(Tiling(model, HOST, 8).of(layer, []))
            for mlp in mlps_of(layer):
                mlp.forward = watched(mlp.forward)
        ours = model(input_ids=ids, labels=ids, use_cache=False).loss
    theirs = stock(input_ids=ids, labels=ids, use_cache=False).loss
    (ours + theirs).backward()

    assert {shape[-2] for shape in saved if len(shape) > 1} == {8, 1}  # the last is one token
    assert all(shape[-1] <= families.SIZES["hidden_size"] for shape in saved)
    torch.testing.assert_close(ours, theirs)
    for mine, its in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, its.grad, rtol=1e-3, atol=1e-5)
