import json
import os
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunesmith
from tests import tiny
from tunesmith.config import DataOptions
from tunesmith.data.batching.ordering import Subset, mix, places_in_step, split, steps_per_epoch
from tunesmith.data.readers import documents
from tunesmith.data.sources.find import find_sources
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize import encoder, preparing
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import ConfigError, DataError


@pytest.fixture
def store(llama):
    def make(data, max_length=200, folder=llama, **options):
        rules = Preprocessor(tiny.chat_of(folder), max_length, DataOptions.parse(options))
        return prepare(find_sources(data), rules)

    return make


def test_rows_read_are_used_or_skipped(llama, tmp_path):
    rows = [*tiny.questions(3), {"question": "sea " * 99, "answer": "x"}, {"frage": "?"}]
    path = tiny.write_rows(
        tmp_path / "mixed.jsonl", [*rows, {"question": "a", "answer": "b " * 99}]
    )
    path.write_text(path.read_text() + "\n{oops\n")
    found = tunesmith.inspect(llama, path, max_length=64, limit=0)
    assert (found.read, found.used, found.cut) == (7, 4, 1)
    assert [(s.file, s.row) for s in found.skipped] == [(str(path), row) for row in (4, 5, 8)]
    assert [example.row for example in found.examples] == [1, 2, 3, 6]


def test_records_and_a_file_give_the_same_tokens(llama, data):
    rows = (json.loads(line) for line in data.read_text().splitlines())
    from_file, from_python = (tunesmith.inspect(llama, x, limit=0).examples for x in (data, rows))
    assert [e.ids for e in from_file] == [e.ids for e in from_python]


def test_nothing_left_to_train_names_the_length_needed(llama):
    rows = [{"question": "sea " * 40, "answer": "x"}]
    needed = len(tunesmith.inspect(llama, rows).examples[0].ids)
    with pytest.raises(DataError, match=f"Use --max-length {needed} or more"):
        tunesmith.inspect(llama, rows, max_length=16)


def test_a_few_broken_rows_are_reported_and_many_stop_the_run(train, tmp_path, told):
    train(rows=[*tiny.questions(40), {"frage": "?"}], max_steps=1)
    assert "row 41: no prompt and answer" in told.text
    with pytest.raises(DataError, match="row 4: no prompt and answer"):
        train("refused", rows=[*tiny.questions(3), {"frage": "?"}])
    assert not (tmp_path / "refused").exists()


def test_rendered_chats_as_text_name_the_flag(llama, told):
    tunesmith.inspect(llama, [{"text": "a file that mentions <|im_end|>"}])
    assert "--keep-special-tokens" not in told.text
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHo<|im_end|>"
    tunesmith.inspect(llama, [{"text": text}])
    assert "--keep-special-tokens" in told.text


def test_evaluation_data_is_checked_against_the_training_data(train, told):
    train(eval_data=[*tiny.questions(2), {"text": "the sea"}], max_steps=1)
    assert "another format" in told.text
    assert "2 of 3 evaluation examples are also in the training data" in told.text


def test_the_cache_follows_content_and_options_and_not_names(store, data, tmp_path):
    first = store(data).folder
    moved = data.rename(tmp_path / "moved.jsonl")
    assert (store(moved).folder, store(moved).files[0].name) == (first, str(moved))
    others = [
        store(moved, max_length=199),
        store(moved, train_on_prompt=True),
        store(moved, folder=tiny.save_tokenizer(tmp_path / "template", "x" + tiny.CHATML)),
        store(moved, folder=tiny.save_tokenizer(tmp_path / "tokenizer", kind="pieces")),
    ]
    before = moved.stat()
    moved.write_text(moved.read_text().replace("river", "rover"))
    os.utime(moved, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len({first, store(moved).folder, *(other.folder for other in others)}) == 6


def test_a_damaged_cache_is_rebuilt(store, data):
    first = store(data)
    ids, folder = first[21][0].ids, first.folder
    del first  # Windows cannot truncate a file that is mapped
    (folder / "ids.bin").write_bytes(b"")
    assert store(data)[21][0].ids.tolist() == ids.tolist()


@pytest.mark.parametrize("seed", range(5))
def test_copies_stay_on_one_side_of_the_split(store, seed):
    train, held = split(store(tiny.questions(30) + tiny.questions(20)), 0.2, seed)
    sides = [{e[0].ids.tobytes() for e in side.take(slice(None))} for side in (train, held)]
    assert not sides[0] & sides[1]
    assert len(train) + len(held) == 50
    assert len(held) in (9, 10)


def test_a_lone_document_holds_out_its_tail(store):
    tokens = store([{"text": " ".join(map(str, range(400)))}], max_length=32)
    _, held = split(tokens, 0.1, seed=3)
    assert held.numbers.tolist() == list(range(len(tokens)))[-round(len(tokens) / 10) :]


@given(st.integers(1, 40), st.integers(1, 12), st.none() | st.integers(0, 2**63 - 1))
def test_each_epoch_takes_every_example_once(examples, batch, seed):
    count = steps_per_epoch(examples, batch)
    for first in (1, count + 1):
        steps = [places_in_step(first + n, examples, batch, seed) for n in range(count)]
        assert sorted(np.concatenate(steps)) == list(range(examples))


def test_the_order_changes_with_the_seed_and_the_epoch_and_never_with_a_release():
    orders = [places_in_step(step, 8, 8, seed).tolist() for step, seed in [(1, 0), (2, 0), (1, 1)]]
    assert len(set(map(tuple, orders))) == 3
    assert orders[0] == [1, 2, 4, 0, 6, 7, 3, 5]
    assert places_in_step(2, 8, 8, None).tolist() == list(range(8))


def arrays(tokens):
    return {path.name: path.read_bytes() for path in tokens.folder.glob("*.bin")}


def test_many_processes_give_the_store_that_one_does(store, tmp_path, monkeypatch):
    rows = [*tiny.questions(60), {"frage": "?"}, {"question": "<|im_end|>", "answer": "cafÃ©"}]
    files = [tiny.write_rows(tmp_path / "rows.jsonl", rows * 2), tmp_path / "long.txt"]
    files[1].write_text("".join(tiny.CORPUS) * 9)
    monkeypatch.setattr(documents, "PASSAGE", 300)
    alone = store(files)
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "another"))
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    monkeypatch.setattr(preparing, "CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(encoder, "_Encoder", None)  # so that this process cannot do the work
    together = store(files)
    assert arrays(together) == arrays(alone)
    assert together.files == alone.files


def test_a_process_that_tokenises_imports_neither_torch_nor_transformers():
    code = "import sys, tunesmith.data.tokenize.encoder\n"
    code += "print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("kind", ["bytes", "pieces", "legacy"])
def test_a_long_file_read_in_passages_gives_the_examples_of_one_row(
    store, tmp_path, monkeypatch, kind
):
    text = "".join(tiny.CORPUS).replace("? ", "?\n").replace("def f(x):\n    return", "sea") * 5
    folder = tiny.save_tokenizer(tmp_path / "model", kind=kind, start=True)
    whole = store([{"text": text}], 32, folder)
    (tmp_path / "book.txt").write_text(text)
    monkeypatch.setattr(documents, "PASSAGE", 150)
    streamed = store(tmp_path / "book.txt", 32, folder)
    assert len(set(streamed.column("group"))) == streamed.files[0].read == 1
    for name in ("ids.bin", "trained.bin", "sequences.bin"):
        assert arrays(streamed)[name] == arrays(whole)[name]


@given(st.text(st.sampled_from("ab \n.字。")), st.integers(1, 9))
def test_passages_join_up_to_the_text(text, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "PASSAGE", 3)
        found = list(documents.passages(text[i : i + block] for i in range(0, len(text), block)))
    assert "".join(found) == text
    assert all(0 < len(passage) <= 6 for passage in found)


def test_a_large_file_of_no_known_shape_is_refused_before_its_end(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 1)
    path = tiny.write_rows(tmp_path / "x.jsonl", [{"frage": "?"}] * 20_000 + tiny.questions(1))
    with pytest.raises(DataError, match="among its columns: frage"):
        tunesmith.inspect(llama, path)


def test_garbled_text_is_reported_and_fix_text_mends_only_that(llama, told):
    sound = {"question": "Où est le “café”?", "answer": "Là — naïve &amp; ﬁne"}
    garbled = sound | {"question": "Où est le café?".encode().decode("cp1252")}
    rows = [sound, garbled]
    tunesmith.inspect(llama, rows)
    assert "row 2: text that was once decoded wrongly" in told.text
    mended = tunesmith.inspect(llama, rows, fix_text=True).examples
    meant = tunesmith.inspect(llama, [sound, sound | {"question": "Où est le café?"}]).examples
    assert mended == meant


def ids_of(model, data, **options):
    return [e.ids for e in tunesmith.inspect(model, data, limit=0, **options).examples]


def test_prepared_data_trains_to_the_same_weights_without_its_files(train, llama, data, tmp_path):
    options = {"max_length": 96, "system": "Be brief.", "chat_template": "plain"}
    direct, ids = train("direct", **options), ids_of(llama, data, **options)
    folder = tunesmith.prepare(llama, data, tmp_path / "prepared", **options)
    data.unlink()
    assert ids_of(llama, folder) == ids
    run = train("from-folder", rows=folder)
    tiny.assert_same_run(direct.path, run.path)
    assert run.generate("Who?", max_new_tokens=6) == direct.generate("Who?", max_new_tokens=6)
    assert run.evaluate(folder).examples == 22


def test_prepared_data_joins_other_data(llama, data, tmp_path):
    folder, more = tunesmith.prepare(llama, data, tmp_path / "prepared"), [{"text": "the sea"}]
    expected = ids_of(llama, [more, data, more])
    found = tunesmith.inspect(llama, [more, folder, more], limit=0).examples
    assert [example.ids for example in found] == expected
    assert [example.file for example in found[:2]] == ["<records 1>", str(data)]


def test_two_folders_that_were_prepared_from_one_file_are_told_apart(llama, tmp_path):
    rows, more = [{"question": "Q", "en": "Hello", "fr": "Salut"}], [{"text": "the sea"}]
    for column in ("en", "fr"):
        folder = tunesmith.prepare(llama, rows, tmp_path / column, answer_column=column)
        assert ids_of(llama, [folder, more])[:1] == ids_of(llama, rows, answer_column=column)


def test_prepared_data_is_refused_where_it_would_give_wrong_tokens(llama, data, tmp_path):
    folder = tunesmith.prepare(llama, data, tmp_path / "prepared", max_length=64)
    other = tiny.save_model(tmp_path / "other", template="x" + tiny.CHATML)
    with pytest.raises(DataError, match="another chat template"):
        tunesmith.inspect(other, folder)
    with pytest.raises(DataError, match="another tokenizer"):
        tunesmith.inspect(tiny.save_tokenizer(other, kind="pieces"), folder)
    with pytest.raises(DataError, match="max_length 64, not 32"):
        tunesmith.inspect(llama, folder, max_length=32)


def test_prepare_replaces_only_prepared_data_and_only_when_asked(llama, data, tmp_path):
    folder = tunesmith.prepare(llama, data, tmp_path / "prepared")
    with pytest.raises(DataError, match="--overwrite"):
        tunesmith.prepare(llama, data, folder)
    tunesmith.prepare(llama, tiny.questions(2), folder, overwrite=True)
    assert len(ids_of(llama, folder)) == 2
    with pytest.raises(DataError, match="holds more than prepared data"):
        tunesmith.prepare(llama, data, tmp_path, overwrite=True)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=2), st.integers(0, 9))
def test_weights_are_shares_and_no_example_is_lost(llama, weights, seed):
    rows = tiny.questions(37)
    tokens = prepare(find_sources([rows[:30], rows[30:]]), Preprocessor(tiny.chat_of(llama), 99))
    counts = np.bincount(mix(Subset.whole(tokens), weights, seed).numbers, minlength=37)
    assert counts[:30].sum() / counts.sum() == pytest.approx(weights[0] / sum(weights), abs=0.02)
    assert counts.min() == 1
    assert max(np.ptp(counts[:30]), np.ptp(counts[30:])) <= 1


def test_a_mixed_run_holds_out_first_and_is_repeated_by_its_config(train, data, tmp_path, told):
    few = tiny.write_rows(tmp_path / "few.jsonl", tiny.questions(26)[22:])
    run = train(rows=[data, few], weights=[1, 1], eval_fraction=0.1)
    assert "few.jsonl: 50% of an epoch" in told.text
    again = tunesmith.train(config=run.path / "config.yaml", output=tmp_path / "again")
    tiny.assert_same_run(run.path, again.path)
    with pytest.raises(ConfigError, match="1 weights for 2 DATA"):
        train("refused", rows=[data, few], weights=[1])


def test_types_may_change_from_row_to_row_and_a_bad_value_is_named(llama, tmp_path):
    call = {"name": "f", "arguments": "{city"}
    rows = [
        {"id": 1, "input": "Q", "output": "four"},
        {"id": "b", "input": [{"type": "text", "text": "Q"}], "output": 4},
        {"id": [None], "input": "Q", "output": {"value": 4}},
        {"id": {}, "input": "Q", "output": "", "tool_calls": [call]},
    ]
    found = tunesmith.inspect(llama, path := tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert ["".join(example.pieces) for example in found.examples] == [
        f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>"
        for answer in ("four", "4")
    ]
    value, arguments = map(str, found.skipped)
    assert value.startswith(f"{path}, row 3: `output` is an object")
    assert arguments.startswith(f"{path}, row 4: `tool_calls[0].arguments` is not valid JSON")


def test_copies_are_counted_within_a_file_and_across_files(llama, tmp_path, told):
    rows = tiny.questions(6)
    first = tiny.write_rows(tmp_path / "a.jsonl", [*rows[:4], rows[0]])
    second = tiny.write_rows(tmp_path / "b.jsonl", rows[2:])
    assert tunesmith.inspect(llama, [first, second]).duplicates == 3
    assert "Repeats of an earlier example: 3." in told.text


def test_another_output_or_learning_rate_does_not_tokenise_again(train, monkeypatch):
    train("first", max_steps=1)
    monkeypatch.setattr(encoder, "encode_chunk", lambda *_: pytest.fail("tokenised again"))
    train("second", max_steps=1, learning_rate=0.5)


def test_each_qna_file_is_counted_and_one_with_no_example_stops_before_the_run(
    train, llama, tmp_path, told
):
    def qna(name, pairs):
        seeds = [{"context": "C", "questions_and_answers": pairs}]
        (path := tmp_path / name / "qna.yaml").parent.mkdir()
        path.write_text(json.dumps({"version": 3, "created_by": "a", "seed_examples": seeds}))
        return path

    two, three = qna("two", tiny.questions(2)), qna("three", tiny.questions(3))
    tunesmith.inspect(llama, [two, three])
    for path, count in [(two, 2), (three, 3)]:
        assert re.search(f"{re.escape(str(path))}: .* {count} examples", told.text)

    empty = qna("none", [{"answer": "A"}])
    with pytest.raises(DataError) as caught:
        train(name="refused", rows=[two, empty])
    assert not (tmp_path / "refused").exists()
    assert f"{empty}, row 1: seed example 1, pair 1: `question` is missing" in str(caught.value)


@pytest.mark.parametrize("name", ["rows.jsonl", "book.txt"])
def test_ten_times_the_corpus_is_prepared_and_read_in_about_the_same_memory(
    llama, tmp_path, monkeypatch, name
):
    """Of Python and numpy. Every buffer is shrunk, so that even the small corpus fills it."""
    monkeypatch.setattr("loky.cpu_count", lambda: 1)
    monkeypatch.setattr(documents, "PASSAGE", 2000)
    monkeypatch.setattr(preparing, "CHUNK_CHARACTERS", 2000)
    monkeypatch.setattr("tunesmith.data.code.dumps._SAMPLE", 2**13)
    monkeypatch.setattr("tunesmith.data.readers.files._BLOCK", 2**13)
    monkeypatch.setattr("tunesmith.data.readers.documents._SAMPLE", 2**13)
    text, rules = "".join(tiny.CORPUS) * 3, Preprocessor(tiny.chat_of(llama), 1024)
    line = text if name.endswith(".txt") else json.dumps({"text": text}) + "\n"

    def peaks(lines):
        (tmp_path / name).write_text(line * lines)
        tracemalloc.start()
        try:
            tokens = prepare(find_sources(tmp_path / name), rules)
            prepared = tracemalloc.get_traced_memory()[1]
            tracemalloc.reset_peak()
            stored = TokenStore(tokens.folder)
            assert sum(len(stored[n][0]) for n in range(len(stored))) > lines * len(text) / 4
            return np.array([prepared, tracemalloc.get_traced_memory()[1]])
        finally:
            tracemalloc.stop()

    peaks(1)  # for what is imported or built only once
    assert max(peaks(400) - peaks(40)) < 0.25 * 360 * len(text)
