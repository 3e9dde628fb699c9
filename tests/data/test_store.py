import json
import os
import shutil

import pytest

import tunesmith
from tests import tiny
from tunesmith import storage
from tunesmith.data.store import TokenStore
from tunesmith.errors import DataError

FILES = ["ids.bin", "trained.bin", "sequences.bin", "examples.bin", "store.json"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "cache"))


def damage(path):
    """In place, so that every hard link has it, and with the same size and time."""
    before, content = path.stat(), path.read_bytes()
    if path.suffix == ".json":
        path.write_bytes(content.replace(b"22", b"23", 1))
    else:
        with path.open("r+b") as file:  # Windows cannot truncate a file that is mapped
            file.write(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert path.read_bytes() != content
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def tokens_of(model, data):
    return [(e.ids, e.trained) for e in tunesmith.inspect(model, data, limit=0).examples]


@pytest.mark.parametrize("name", FILES)
def test_damaged_cached_tokens_are_rebuilt(llama, data, name):
    expected = tokens_of(llama, data)
    (file,) = storage.cache_folder().glob(f"tokens/*/{name}")
    damage(file)
    assert tokens_of(llama, data) == expected
    TokenStore(file.parent).verify()


@pytest.mark.parametrize("name", FILES)
def test_damaged_prepared_data_is_refused_until_it_is_prepared_again(llama, data, tmp_path, name):
    expected = tokens_of(llama, data)
    tunesmith.prepare(llama, data, folder := tmp_path / "my tokens")
    damage(folder / name)
    for sources in (folder, [folder, data]):
        with pytest.raises(DataError, match=rf"{name} has changed.*\n.*my tokens' --overwrite"):
            tokens_of(llama, sources)
    tunesmith.prepare(llama, data, folder, overwrite=True)
    assert tokens_of(llama, folder) == expected


def interrupt(run):
    (run / "summary.json").unlink()
    shutil.rmtree(run / "checkpoints/step-4")


def test_a_run_s_damaged_tokens_are_rebuilt_from_its_data(train, tmp_path, told):
    held_out = tiny.write_rows(tmp_path / "eval.jsonl", tiny.questions(3))
    run = train(checkpoint_every=2, eval_data=held_out, system="Be brief").path
    whole = shutil.copytree(run, tmp_path / "whole")
    interrupt(run)
    damage(run / "tokens/train/ids.bin")
    (run / "tokens/eval/trained.bin").write_bytes(b"")
    tiny.assert_same_run(whole, tunesmith.resume(run).path)
    assert told.text.count("has been rebuilt") == 2


def test_damaged_tokens_whose_data_changed_are_refused_and_both_remedies_work(train, tmp_path):
    rows, run = tmp_path / "rows.jsonl", tmp_path / "run"

    def start():
        tiny.write_rows(rows, tiny.questions(22))
        return train(rows=rows, checkpoint_every=2, overwrite=True)

    whole = shutil.copytree(start().path, tmp_path / "whole")
    for remedy in (
        start,
        lambda: shutil.copytree(whole / "tokens", run / "tokens", dirs_exist_ok=True),
    ):
        interrupt(run)
        damage(run / "tokens/train/ids.bin")
        tiny.write_rows(rows, tiny.questions(22)[::-1])
        with pytest.raises(DataError, match=r"from a copy, or .*train` again with --overwrite"):
            tunesmith.resume(run, keep_data=True)
        remedy()
        tiny.assert_same_run(whole, tunesmith.resume(run, keep_data=True).path)


def test_a_copy_never_vouches_for_bytes_that_changed(llama, data, tmp_path):
    tunesmith.prepare(llama, data, folder := tmp_path / "prepared")
    tokens = TokenStore(folder)
    tokens.verify()
    damage(folder / "ids.bin")
    (copy := tmp_path / "copy").mkdir()
    tokens.copy_to(copy)
    with pytest.raises(DataError, match=r"ids\.bin has changed"):
        TokenStore(copy)[0]


def test_a_store_without_checksums_opens_and_can_be_copied(llama, data, tmp_path):
    tunesmith.prepare(llama, data, folder := tmp_path / "prepared")
    index = json.loads((folder / "store.json").read_text())
    del index["checksums"], index["digest"]
    (folder / "store.json").write_text(json.dumps(index))
    tunesmith.prepare(llama, folder, tmp_path / "copy")
    assert tokens_of(llama, folder) == tokens_of(llama, tmp_path / "copy") == tokens_of(llama, data)


def test_a_damaged_tokenizer_in_the_cache_is_trained_again(train):
    options = {"from_scratch": True, "vocab_size": 300, "max_steps": 1}
    first = train("first", **options)
    files = list(storage.cache_folder().glob("*/*/tokenizer.json"))
    assert len(files) == 2  # as trained, and beside the new model's config
    for file in files:
        file.write_bytes(bytes(file.stat().st_size))
    tiny.assert_same_run(first.path, train("second", **options).path)
