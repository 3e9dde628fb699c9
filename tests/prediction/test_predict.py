import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoTokenizer

import tunesmith
from tests import tiny
from tunesmith.cli import main
from tunesmith.data.sources.source import Source
from tunesmith.errors import ConfigError, DataError, Interrupted, StorageError
from tunesmith.inference.engine import LoadedModel
from tunesmith.inference.generator import Generator, StockGenerator
from tunesmith.inference.grammar import Choices
from tunesmith.models.forward.packed import PackedForward
from tunesmith.prediction import writers
from tunesmith.prediction.journal import Journal, Outcome, journal_for

LABELS = ("sea", "sea song", "river run")
EXACT = {"precision": "fp32", "device": "cpu"}
SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    rows = [{"body": row["text"], "queue": row["label"]} for row in tiny.tickets(30, LABELS)]
    columns = {"prompt_column": "body", "answer_column": "queue", "system": "Route it."}
    options = {"max_steps": 4, "learning_rate": 0.01, "samples": 0, **columns, **EXACT}
    return tunesmith.train(llama, rows, output=tmp_path_factory.mktemp("runs") / "run", **options)


@pytest.fixture(scope="module")
def stock(run, llama):
    model = PeftModel.from_pretrained(tiny.load_stock(llama), run.path / "adapter")
    return model, AutoTokenizer.from_pretrained(run.path / "adapter")


@pytest.fixture
def rows():
    texts = [row["text"] for row in tiny.tickets(9)]
    return [{"id": f"00{n}", "body": text, "size": n} for n, text in enumerate(reversed(texts))]


@pytest.fixture
def file(rows, tmp_path):
    return tiny.write_rows(tmp_path / "in.jsonl", rows)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(LoadedModel, "_placed", lambda *_: pytest.fail("the weights were loaded"))


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def prompt_of(tokenizer, text):
    chat = [{"role": "system", "content": "Route it."}, {"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_each_row_gets_the_reply_of_stock_peft(run, stock, rows, file, tmp_path, capsys):
    out, (model, tokenizer) = tmp_path / "out.jsonl", stock
    flags = ["--max-new-tokens", "6", "--precision", "fp32", "--json"]
    assert main(["predict", str(run.path), str(file), "-o", str(out), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == len(rows)
    for row, written in zip(rows, lines(out), strict=True):
        ids, stop = prompt_of(tokenizer, row["body"]), tokenizer.encode("<|im_end|>")[-1]
        new = model.generate(torch.tensor([ids]), eos_token_id=stop, **SHORT)[0, len(ids) :]
        assert written.pop("prediction_cut", False) == (stop not in new)
        assert written == row | {"prediction": tokenizer.decode(new[new != stop])}
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_generate_takes_a_list_of_prompts(run):
    chat = [{"role": "user", "content": "Which moon?"}]
    prompts = ["What is the sea?", chat, "End"]
    assert run.generate(prompts, **SHORT) == [run.generate(one, **SHORT) for one in prompts]
    first, second = run.generate(["End", "End"], temperature=5, seed=1, **SHORT)
    assert first != second
    assert run.generate([]) == []


@pytest.mark.parametrize("is_paged", [True, False])
@pytest.mark.parametrize("asked", [{"known_labels": True}, {"labels": LABELS}])
def test_a_label_has_the_probability_that_stock_peft_gives(
    run, stock, file, tmp_path, asked, is_paged, monkeypatch
):
    if not is_paged:
        monkeypatch.setattr(Generator, "of", lambda forward, *_: StockGenerator(forward))
    run.predict(file, tmp_path / "out.jsonl", **asked)
    model, tokenizer = stock
    every = {label: tokenizer.encode(f"{label}<|im_end|>") for label in LABELS}
    for row in lines(tmp_path / "out.jsonl"):
        prompt, own, expected = prompt_of(tokenizer, row["body"]), every[row["prediction"]], 1
        with torch.no_grad():
            logits = model(torch.tensor([prompt + own])).logits[0, len(prompt) - 1 :]
        for n, token in enumerate(own):
            allowed = sorted({ids[n] for ids in every.values() if ids[:n] == own[:n]})
            chances = logits[n, allowed].softmax(0)
            assert allowed[chances.argmax()] == token
            expected *= float(chances.max())
        assert row["prediction_probability"] == pytest.approx(expected, rel=1e-3)


@given(st.sets(st.lists(st.integers(1, 3), max_size=4).map(tuple), min_size=2), st.integers(0, 99))
def test_any_logits_lead_to_one_of_the_choices(sequences, seed):
    tokens = {str(ids): [*ids, 0] for ids in sequences}
    constraint, written, text = Choices(tokens).start(), [], None
    random = np.random.default_rng(seed)
    while text is None:
        written.append(random.choice(np.flatnonzero(constraint.allowed())))
        text = constraint.accept(written[-1], 0.5)
    assert constraint.probability == 0.5 ** len(written)
    assert tokens[text][: len(written)] == written


@pytest.mark.parametrize("suffix", writers.WRITERS)
def test_each_type_of_file_holds_the_same_rows(run, rows, file, tmp_path, suffix):
    out, text = tmp_path / f"out{suffix}", {"dtype": {"id": str}}
    run.predict(file, out, known_labels=True)
    read = {
        ".jsonl": lambda: pd.read_json(out, lines=True, **text),
        ".json": lambda: pd.read_json(out, **text),
        ".csv": lambda: pd.read_csv(out, **text),
        ".tsv": lambda: pd.read_csv(out, sep="\t", **text),
        ".xlsx": lambda: pd.read_excel(out, **text),
        ".parquet": lambda: pd.read_parquet(out),
    }
    table = read[suffix]()
    assert table[["id", "body", "size"]].to_dict("records") == rows
    assert {*table["prediction"]} <= {*LABELS}
    with pytest.raises(DataError, match="has a column prediction already"):
        run.predict(out, tmp_path / "again.jsonl")


def test_a_formula_stays_text_in_a_spreadsheet(run, tmp_path):
    rows = [{"body": "@SUM(A1)", "change": "-4.50", "=note": "a\x1bb"}]
    for name in ("out.csv", "out.xlsx"):
        run.predict(rows, tmp_path / name, labels=["=1+1", "=2+2"])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as text:
        (row,) = csv.DictReader(text)
    assert (row["body"], row["change"], row["'=note"]) == ("'@SUM(A1)", "-4.50", "a\x1bb")
    assert row["prediction"] in ("'=1+1", "'=2+2")
    header, cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    assert cells[3].value in ("=1+1", "=2+2")
    assert {cell.data_type for cell in (*header, *cells[:4])} == {"s"}


def test_a_stopped_job_goes_on_to_the_same_file(run, file, tmp_path, monkeypatch):
    options, out, add = {"temperature": 1, "seed": 3, **SHORT}, tmp_path / "out.jsonl", Journal.add
    run.predict(file, tmp_path / "whole.jsonl", **options)

    def add_four(self, *arguments):
        add(self, *arguments)
        if len(self) == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", add_four)
        with pytest.raises(Interrupted, match="after 4 of 9 rows"):
            run.predict(file, out, **options)
    assert not out.exists()
    with pytest.raises(StorageError, match="of another model, data or options"):
        run.predict(file, out, **SHORT)
    assert run.predict(file, out, **options).resumed == 4
    assert out.read_text("utf-8") == (tmp_path / "whole.jsonl").read_text("utf-8")


def test_a_journal_of_the_first_format_opens(tmp_path):
    shutil.copy(Path(__file__).with_name("first.unfinished.sqlite"), tmp_path)
    with journal_for(tmp_path / "first.csv", "job", overwrite=False) as journal:
        assert list(journal) == [Outcome("sea", 0.5), Outcome(None, error="Too long.")]


def test_predictions_outlive_a_type_that_cannot_hold_them(run, tmp_path, monkeypatch):
    file = tiny.write_rows(tmp_path / "in.jsonl", [{"body": "sea"}] * 2)
    options = {"labels": ["the sea", "the river"]}
    monkeypatch.setattr(writers, "_CELL_CHARACTERS", 5)
    with pytest.raises(DataError, match=r"Name a \.jsonl file"):
        run.predict(file, tmp_path / "out.xlsx", **options)
    monkeypatch.setattr(PackedForward, "prefill", None)
    assert run.predict(file, tmp_path / "out.jsonl", **options).resumed == 2


def test_a_row_with_no_usable_prompt_keeps_its_place(run, tmp_path):
    chat = [{"role": "user", "content": "sea"}, {"role": "assistant", "content": "Not seen."}]
    rows = [{"body": "sea"}, {"body": "moon " * 5000}, {"messages": chat}, {"body": ""}]
    file = tiny.write_rows(tmp_path / "in.jsonl", rows)
    assert run.predict(file, tmp_path / "out.jsonl", **SHORT).failed == 2
    plain, long, as_a_chat, empty = lines(tmp_path / "out.jsonl")
    assert plain["prediction"] == as_a_chat["prediction"] is not None
    assert long["prediction"] is empty["prediction"] is None
    assert "row 2: The prompt has" in long["prediction_error"]
    assert "row 4" in empty["prediction_error"]


@pytest.mark.parametrize("text", ["moon " * 5000, ""], ids=["too long", "empty"])
def test_a_job_that_would_mostly_fail_is_refused_unless_it_is_allowed(run, tmp_path, request, text):
    rows, out = [{"id": 1, "body": "sea"}, *[{"id": 2, "body": text}] * 3], tmp_path / "out.jsonl"
    assert run.predict(rows, tmp_path / "all.jsonl", max_broken=1, **SHORT).failed == 3
    request.getfixturevalue("no_weights")
    with pytest.raises(DataError, match=r"3 of 4 rows .*row 2.*\n.*--max-broken 1"):
        tunesmith.predict(run.path, rows, out)
    with pytest.raises(DataError, match="3 of 3 rows"):
        tunesmith.predict(run.path, rows[1:], out, max_broken=1)
    assert [path.name for path in tmp_path.iterdir()] == ["all.jsonl"]


def test_saving_the_input_in_mid_job_moves_no_prediction(run, rows, file, tmp_path, monkeypatch):
    run.predict(file, tmp_path / "calm.jsonl", **SHORT)
    add = Journal.add

    def save_and_add(*arguments):
        tiny.write_rows(file, rows[::-1])
        add(*arguments)

    monkeypatch.setattr(Journal, "add", save_and_add)
    run.predict(file, tmp_path / "out.jsonl", **SHORT)
    assert lines(tmp_path / "out.jsonl") == lines(tmp_path / "calm.jsonl")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
def test_the_output_and_the_journal_are_no_more_open_than_the_input(run, file, monkeypatch):
    file.chmod(0o600)
    out, commit, modes = file.with_name("out.csv"), Journal.commit, set()

    def look_and_commit(journal):
        modes.add(out.with_suffix(".unfinished.sqlite").stat().st_mode & 0o777)
        commit(journal)

    monkeypatch.setattr(Journal, "commit", look_and_commit)
    run.predict(file, out, **SHORT)
    assert modes == {out.stat().st_mode & 0o777} == {0o600}


@pytest.mark.usefixtures("no_weights")
def test_refusals_come_before_the_model_loads(run, llama, file, tmp_path):
    (table := tmp_path / "in.csv").write_text("id,Frage\n1,Wer?\n2,Wo?\n")
    unfit = r"(?s)in.csv: the run read its prompts from body.*id, Frage.*--prompt-column Frage"
    with pytest.raises(DataError, match=unfit):
        run.predict(table, tmp_path / "out.csv")
    with pytest.raises(StorageError, match="the data itself"):
        run.predict(file, file, overwrite=True)
    with pytest.raises(StorageError, match="already exists"):
        run.predict(file, table)
    with pytest.raises(ConfigError, match=r"\.jsonl"):
        run.predict(file, tmp_path / "out.txt")
    with pytest.raises(ConfigError, match="--labels"):
        tunesmith.predict(llama, file, tmp_path / "out.csv", known_labels=True)


def test_a_list_under_one_header_keeps_its_commas(run, tmp_path):
    texts = ["Hi, where is my card", "It cost 1,200", "the sea", "a song", "the river"]
    (tmp_path / "list.csv").write_text("\n".join(["text", *texts, ""]))
    assert not run.predict(tmp_path / "list.csv", tmp_path / "out.json", **SHORT).failed
    assert [row["text"] for row in json.loads((tmp_path / "out.json").read_text())] == texts

    (tmp_path / "list.csv").write_text("\n".join(texts[2:]))
    with pytest.raises(DataError, match=r"needs a first line `text`\.$"):
        run.predict(tmp_path / "list.csv", tmp_path / "out.csv")


def test_labels_stay_known_after_training_on_a_few_corrections(run, file, tmp_path):
    rows = [{"question": "the river", "answer": "sea"}, {"question": "a song", "answer": "sea"}]
    later = tunesmith.train(run.path, rows, output=tmp_path / "later", max_steps=1, **EXACT)
    later.predict(file, tmp_path / "out.json", prompt_column="body", known_labels=True)
    found = json.loads((tmp_path / "out.json").read_text())
    assert all(row["prediction"] in LABELS and row["prediction_probability"] < 1 for row in found)


def test_the_input_is_read_to_check_to_answer_and_to_write(run, file, tmp_path, monkeypatch):
    reads, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda *args: reads.append(1) or read(*args))
    run.predict(file, tmp_path / "out.jsonl", **SHORT)
    assert len(reads) == 3


def test_the_run_s_column_may_first_appear_in_a_later_row(run):
    first, *others = run.predict([{"id": 1}, *[{"id": 2, "body": "sea"}] * 2], known_labels=True)
    assert "row 1" in first["prediction_error"]
    assert all(row["prediction"] in LABELS for row in others)
