"""Our loading, one parameter at a time, against `from_pretrained`."""

import json

import pytest
import torch

from tests import tiny
from tunesmith.backends.devices import DTYPES, Compute
from tunesmith.config import MemoryOptions
from tunesmith.errors import ModelError
from tunesmith.models.forward.blocks import fused_weights
from tunesmith.models.targets import find_target
from tunesmith.models.weights import stored
from tunesmith.models.weights.placement import Placement


def loaded(folder, precision="fp32", **levers):
    placement = Placement(find_target(str(folder)).base, Compute(torch.device("cpu"), precision))
    placement.apply(MemoryOptions(**levers), 1)
    return placement.model


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen3_moe", "mamba"])
def test_a_model_loads_as_transformers_loads_it(tmp_path, family, precision):
    changes = {"num_experts": 12, "moe_intermediate_size": 8} if family == "qwen3_moe" else {}
    folder = tiny.save_model(tmp_path, family, dtype=torch.bfloat16, **changes)
    stock = tiny.load_stock(folder, dtype=DTYPES[precision])
    torch.testing.assert_close(
        tensors_of(loaded(folder, precision)), tensors_of(stock), rtol=0, atol=0
    )


def test_narrow_weights_stay_narrow_and_give_the_wide_logits(tmp_path):
    folder = tiny.save_model(tmp_path, "gemma2", dtype=torch.bfloat16)
    model = loaded(folder, narrow_weights=True)
    assert {p.dtype for p in model.parameters() if p.ndim == 2} == {torch.bfloat16}
    torch.testing.assert_close(tiny.logits_of(model), tiny.logits_of(tiny.load_stock(folder)))


@pytest.mark.usefixtures("cpu_kernels")
def test_packed_weights_give_their_room_back_when_a_layer_is_streamed(llama):
    compute = Compute(torch.device("cpu"), "fp32", "native")
    placement = Placement(find_target(str(llama)).base, compute)
    packable = fused_weights(placement.model, {"attention", "mlp"})
    expected, sizes = tiny.logits_of(tiny.load_stock(llama)), []
    for streamed in (0, 1):
        placement.apply(MemoryOptions(stream_layers=streamed), 1, packable)
        torch.testing.assert_close(tiny.logits_of(placement.model), expected)
        last = placement.model.model.layers[-1].mlp.up_proj.weight
        sizes.append(last.packed.untyped_storage().nbytes())
    assert sizes[1] < 0.51 * sizes[0]


def test_embeddings_that_are_stored_apart_stay_apart(tmp_path):
    folder = tiny.save_model(tmp_path, tie_word_embeddings=False)
    expected = tiny.logits_of(tiny.load_stock(folder))
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(tiny.logits_of(loaded(folder)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_shards_are_converted_and_train_the_same(train, tmp_path, monkeypatch, zipped):
    monkeypatch.setattr(stored, "PIECE_BYTES", 10_000)
    folder, state = tiny.save_model(tmp_path / "old"), tiny.random_model("llama").state_dict()
    (folder / "model.safetensors").unlink()
    places = {key: f"pytorch_model-{'layers' in key:d}.bin" for key in state}
    for name in set(places.values()):
        shard = {key: state[key] for key in state if places[key] == name}
        torch.save(shard, folder / name, _use_new_zipfile_serialization=zipped)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    run = train(model=folder)
    tiny.assert_same_run(train("new").path, run.path)
    assert tiny.load_stock(run.export(tmp_path / "out")).config.model_type == "llama"


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_code_in_a_bin_file_is_never_run(train, tmp_path):
    folder = tiny.save_model(tmp_path / "old")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touch(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="no code in it will be run"):
        train(model=folder)
    assert not (tmp_path / "ran").exists()
