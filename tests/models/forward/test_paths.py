"""The fast path against stock transformers and PEFT, run on one example at a time."""

import peft
import pytest
import torch

from tests import tiny
from tunesmith.backends import HOST
from tunesmith.backends.devices import Compute
from tunesmith.data.batching.packing import Packer
from tunesmith.models.adapters.reading import read_adapter
from tunesmith.models.forward.base import PlainForward, rope_thresholds
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.layers import Dropout
from tunesmith.models.sources import Repository
from tunesmith.models.structure import linear_layers
from tunesmith.ops.pack import Pack

CPU = torch.device("cpu")


@pytest.fixture(params=["torch", "onednn", "native"])
def compute(request):
    if request.param not in HOST.working_matmuls("fp32"):
        pytest.skip(f"{request.param} does not work here")
    return Compute(CPU, "fp32", request.param)


def packed_loss(path, rows, packer=None):
    packs = (packer or Packer(1000)).pack([(row,) for row in rows])
    losses = [outputs.cross_entropy() + outputs.router_loss() for outputs in map(path, packs)]
    return sum(losses) / sum(len(pack.labels) for pack in packs)


def assert_same(ours, theirs, our_weights, their_weights):
    torch.testing.assert_close(ours, theirs)
    assert our_weights.keys() == their_weights.keys()
    names = list(our_weights)
    found = torch.autograd.grad(ours, [our_weights[name] for name in names])
    wanted = torch.autograd.grad(theirs, [their_weights[name] for name in names])
    for name, gradient, expected in zip(names, found, wanted, strict=True):
        assert expected.abs().max() > 0, name
        assert (gradient - expected).norm() <= 1e-4 * expected.norm() + 1e-7, name


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_full_training_has_the_stock_loss_and_gradients(family, compute):
    stock, model = tiny.random_model(family), tiny.random_model(family)
    ours = packed_loss(PackedForward(model, compute), tiny.sequences())
    theirs = tiny.stock_loss(stock, tiny.sequences())
    assert_same(ours, theirs, dict(model.named_parameters()), dict(stock.named_parameters()))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_lora_has_peft_s_loss_and_gradients(family, compute, tmp_path):
    model = tiny.random_model(family).requires_grad_(False)
    config = peft.LoraConfig(
        r=4, lora_alpha=8, target_modules=list(linear_layers(model)), init_lora_weights=False
    )
    stock = peft.get_peft_model(tiny.random_model(family), config).eval()
    stock.save_pretrained(tmp_path)
    adapter = read_adapter(Repository("adapter", tmp_path)).fitted(model)
    adapter.attach(model, compute, Dropout())

    theirs = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight").lower(): weight
        for name, weight in stock.named_parameters()
        if weight.requires_grad
    }
    assert_same(
        packed_loss(PackedForward(model, compute), tiny.sequences()),
        tiny.stock_loss(stock, tiny.sequences()),
        {name: weight for name, weight in model.named_parameters() if weight.requires_grad},
        theirs,
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_plain_path_has_the_stock_loss(family):
    model = tiny.random_model(family)
    ours = packed_loss(PlainForward(model, Compute(CPU, "fp32")), tiny.sequences(), Packer(0))
    torch.testing.assert_close(ours, tiny.stock_loss(model, tiny.sequences()))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_changing_a_neighbour_changes_nothing(family, compute):
    path, kept = PackedForward(tiny.random_model(family), compute), tiny.sequence(range(50, 70))
    losses = [
        path(Pack.of([tiny.sequence(neighbour, context=99), kept])).cross_entropy()
        for neighbour in (range(10, 30), range(100, 120))
    ]
    assert losses[0] == losses[1]


def test_longrope_lengths_are_packed_apart():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny.random_model("phi3", rope_parameters=rope, original_max_position_embeddings=20)
    theirs = tiny.stock_loss(model, tiny.sequences())
    path = PackedForward(model, Compute(CPU, "fp32"))
    packer = Packer(1000, rope_thresholds(model.config))
    torch.testing.assert_close(packed_loss(path, tiny.sequences(), packer), theirs)
    assert abs(packed_loss(path, tiny.sequences()) - theirs) > 1e-3
