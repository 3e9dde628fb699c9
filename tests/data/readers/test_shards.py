import h5py
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tunesmith
from tests import tiny
from tests.data.rows import read
from tunesmith.errors import DataError


def shard(path, rows=6, length=16):
    tokens = np.random.default_rng(0).integers(4, 300, (rows, length + 1))
    data = np.stack([tokens[:, :-1], np.ones((rows, length)), tokens[:, 1:]], 1).astype(np.int32)
    data[1, 1, :5] = 0  # a prompt
    data[2, :, 9:] = 0  # padding
    return save(path, data)


def save(path, data):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=data, compression="gzip")
    return data


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_every_label_of_a_shard_is_trained_even_at_the_last_position(train, tmp_path, path):
    model = tiny.save_model(tmp_path / "model", "gpt2", max_position_embeddings=16)
    ids, mask, labels = torch.tensor(shard(tmp_path / "shards/0.h5")).long().unbind(1)
    (tmp_path / "shards/data_params.json").write_text('{"text": "not data"}')
    losses = F.cross_entropy(tiny.load_stock(model)(ids).logits.mT, labels, reduction="none")
    expected = losses[mask == 1].mean().item()
    run = train(model=model, rows=tmp_path / "shards", batch_size=6, eval_fraction=0, path=path)
    first = tiny.metrics_of(run.path)[0]
    assert (first["loss"], first["trained_tokens"]) == (
        pytest.approx(expected, rel=1e-5),
        mask.sum(),
    )
    assert tunesmith.evaluate(model, tmp_path / "shards").loss == pytest.approx(expected, rel=1e-5)


def test_rows_that_are_longer_than_max_length_are_split_with_no_label_lost(llama, tmp_path):
    data = shard(tmp_path / "0.h5")
    found = tunesmith.inspect(llama, tmp_path / "0.h5", max_length=5, limit=0).examples
    trained = [id_ for e in found for id_, flag in zip(e.ids, e.trained, strict=True) if flag]
    assert trained == data[:, 2][data[:, 1] == 1].tolist()


def test_bad_shards_are_named(llama, tmp_path):
    data = shard(path := tmp_path / "0.h5")
    data[0, 2, 3] += 1
    data[3, 0, 0] = 99_999
    save(path, data)
    assert [(one.row, one.reason[:14]) for one in tunesmith.inspect(llama, path).skipped] == [
        (1, "its labels are"),
        (4, "it has ids out"),
    ]
    with pytest.raises(DataError, match="no tokenizer can be trained"):
        tunesmith.inspect("llama-10m", path)
    save(path, data[:, :2])
    with pytest.raises(DataError, match=r"but one of \[6, 2, 16\]"):
        tunesmith.inspect(llama, path)


@pytest.mark.parametrize(
    ("chunks", "problem"), [((2**20, 3, 64), "chunks are over 512 MiB"), (True, "never written")]
)
def test_a_shard_that_declares_more_than_it_holds_is_refused(tmp_path, chunks, problem):
    with h5py.File(tmp_path / "0.h5", "w") as file:
        file.create_dataset("data", (2**30, 3, 64), np.int32, chunks=chunks)
    with pytest.raises(DataError, match=problem):
        read(tmp_path, None, "0.h5")
    with h5py.File(tmp_path / "0.h5", "w") as file:
        file.create_dataset("data", data=np.ones((2, 3, 64), np.int32), chunks=(1, 3, 64))
    assert len(read(tmp_path, None, "0.h5")) == 2


def test_an_id_past_32_bits_does_not_wrap_around(tmp_path):
    save(tmp_path / "0.h5", np.array([[[2**32 + 5], [1], [6]]]))
    assert "ids outside" in read(tmp_path, None, "0.h5")[0].value.reason
