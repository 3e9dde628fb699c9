"""Streams, with windows of ten rows."""

import itertools
import json
import signal
import sys

import datasets
import pytest

import tunesmith
from tests import tiny
from tunesmith.config import Settings
from tunesmith.data.batching import packing
from tunesmith.data.sources import streams
from tunesmith.data.sources.find import find_sources, find_training_sources
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import ConfigError, DataError, Interrupted
from tunesmith.runs.metrics import Metrics

ROWS = tiny.questions(47)
STREAMS = {
    "sharded": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=3),
    "shuffled": lambda: STREAMS["sharded"]().shuffle(seed=1, buffer_size=15),
    "generated": lambda: datasets.IterableDataset.from_generator(lambda: iter(ROWS)),
}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_ROWS", 10)


@pytest.fixture
def seen(monkeypatch):
    """The ids of each step's examples."""
    steps, make = {}, packing.Batch.of

    def noting(step, examples, packer):
        steps[step] = [tuple(example[0].ids.tolist()) for example in examples]
        return make(step, examples, packer)

    monkeypatch.setattr(packing.Batch, "of", noting)
    return steps


def stop_after(patch, step):
    add = Metrics.add

    def add_then_signal(self, row):
        add(self, row)
        if row["step"] == step:
            signal.raise_signal(signal.SIGINT)

    patch.setattr(Metrics, "add", add_then_signal)


def test_each_row_comes_once_in_a_pass_and_those_held_out_never(train, llama, seen):
    run = train(rows=STREAMS["sharded"](), max_steps=18, batch_size=5, eval_fraction=0.2)
    taken = [ids for step in sorted(seen) for ids in seen[step]]
    everything = [tuple(e.ids) for e in tunesmith.inspect(llama, ROWS, limit=0).examples]
    assert len(set(taken[:45])) == 45
    assert sorted(taken[:45]) == sorted(taken[45:])
    assert set(everything) - set(taken) < set(everything[:10])
    assert taken[8:18] != everything[10:20]
    assert set(taken[8:18]) == set(everything[10:20])
    assert run.summary.eval_loss_after < run.summary.eval_loss_before


@pytest.fixture(scope="module")
def whole_runs():
    """The uninterrupted run on each kind of stream, once a test has trained it."""
    return {}


@pytest.mark.parametrize("step", [5, 8, 14])
@pytest.mark.parametrize("kind", STREAMS)
def test_resume_neither_repeats_nor_skips(train, monkeypatch, tmp_path, whole_runs, kind, step):
    """Step 5 ends a window, and step 14 is in the second pass."""
    options = {"max_steps": 18, "eval_fraction": 0}
    if kind not in whole_runs:
        whole_runs[kind] = train(rows=STREAMS[kind](), **options).path
    with monkeypatch.context() as patch:
        stop_after(patch, step)
        with pytest.raises(Interrupted):
            train("stopped", rows=STREAMS[kind](), **options)
    with pytest.raises(DataError, match="data=stream"):
        tunesmith.resume(tmp_path / "stopped")
    resumed = tunesmith.resume(tmp_path / "stopped", data=STREAMS[kind]())
    tiny.assert_same_run(whole_runs[kind], resumed.path)


def test_an_endless_stream_is_read_only_just_ahead_and_leaves_little_on_disk(train, tmp_path):
    read, on_disk = [], []

    def endless():
        for n in itertools.count():
            read.append(n)
            on_disk.append(len(list(tmp_path.glob("run/tokens/windows/*-window.json"))))
            yield {"question": f"What is {n}?", "answer": "sea"}

    class Rows:  # `datasets` would copy the lists that a function closes over
        __call__ = staticmethod(endless)

        def __deepcopy__(self, memo):
            return self

    run = train(rows=datasets.IterableDataset.from_generator(Rows()), max_steps=50)
    assert 200 <= max(read) + 1 <= 230
    assert 1 <= max(on_disk) <= 3
    assert not list(run.path.glob("tokens/windows/*"))


def test_files_stream_by_name_and_a_change_is_noticed(train, monkeypatch, tmp_path):
    file = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    whole = train(rows=STREAMS["sharded"](), max_steps=10)
    with monkeypatch.context() as patch:
        stop_after(patch, 6)
        with pytest.raises(Interrupted):
            train("stopped", rows=file, stream=True, max_steps=10)
    tiny.write_rows(file, ROWS[::-1])
    with pytest.raises(DataError, match="other rows from row 21 on"):
        tunesmith.resume(tmp_path / "stopped")
    tiny.write_rows(file, ROWS)
    tiny.assert_same_run(whole.path, tunesmith.resume(tmp_path / "stopped").path)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows trains on one device")
def test_workers_share_one_reading_of_a_stream(train):
    options = {"rows": STREAMS["shuffled"](), "max_steps": 8, "batch_size": 13}
    tiny.assert_close_runs(train(**options).path, train("two", devices=2, **options).path, 1e-4)


def test_a_later_row_that_is_broken_is_named_and_a_failure_is_raised(train, told, tmp_path):
    def rows():
        yield from ROWS[:24]
        yield {"question": "Why?", "answer": None}
        yield from ROWS[24:35]
        raise OSError("the line went dead")

    with pytest.raises(DataError, match="OSError: the line went dead"):
        train(rows=datasets.IterableDataset.from_generator(rows), max_steps=30)
    assert "<stream>, row 25" in told.text
    (checkpoint,) = (tmp_path / "run").glob("checkpoints/*/checkpoint.json")
    assert json.loads(checkpoint.read_text())["state"]["step"] == 7


def test_a_model_starts_from_scratch_on_a_stream(train):
    texts = [{"text": f"It runs to the sea {n}. " * (1 + n % 7)} for n in range(60)]
    stream = datasets.Dataset.from_list(texts).to_iterable_dataset()
    rows = tiny.metrics_of(train(rows=stream, from_scratch=True, max_length=32, max_steps=20).path)
    assert rows[-1]["loss"] < rows[0]["loss"] - 1
    assert all(row["tokens"] <= 4 * 32 for row in rows)


def test_a_stream_needs_an_end_and_stands_alone(train):
    with pytest.raises(ConfigError, match="--max-steps"):
        train(rows=STREAMS["sharded"](), epochs=1)
    with pytest.raises(DataError, match="interleave_datasets"):
        train(rows=[STREAMS["sharded"](), ROWS])


def test_a_streamed_file_gives_the_tokens_of_one_that_is_read_whole(llama, tmp_path):
    file = tmp_path / "rows.jsonl"
    answers = ['"2020-01-02"', "7", "2.50", "]"]
    text = "".join(f'{{"question": "?", "answer": {a}}}\r\n\n' for a in answers)
    file.write_bytes(text.encode("utf-8-sig"))
    settings = Settings.parse({"stream": True})
    rules = Preprocessor(tiny.chat_of(llama), 64)
    streamed = prepare(find_training_sources(file, settings), rules)
    whole = prepare(find_sources(file), rules)
    assert streamed.column("content").tolist() == whole.column("content").tolist()
    assert [row.row for row in streamed.skipped] == [row.row for row in whole.skipped] == [7]


def test_another_split_of_an_endless_stream_is_held_out_by_its_start(train):
    endless = datasets.IterableDataset.from_generator(lambda: itertools.cycle(ROWS))
    splits = datasets.IterableDatasetDict(train=STREAMS["sharded"](), test=endless)
    assert (
        "with 10 held out" in (train(rows=splits, eval_split="test").path / "run.log").read_text()
    )
