"""Training stops before much of the data is lost or misread, and each remedy works."""

import json
import shlex

import pytest

import tunesmith
from tests import tiny
from tests.data.remedies import flags_in, refusal, trained
from tests.data.rows import turn
from tunesmith.config import Settings
from tunesmith.data.store import TokenStore
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.run_data import RunData

QA = {"question": "Q", "answer": "good"}
ASK, GOOD = turn("user", "Q"), turn("assistant", "good")


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("roomy") / "model", max_position_embeddings=8192)


@pytest.fixture
def prepare(llama, tmp_path_factory):
    """Check and tokenise rows as `train` does."""

    def prepared(rows, model=llama, **options):
        folder = tmp_path_factory.mktemp("prepared")  # Windows cannot replace a store that is open
        return TokenStore(tunesmith.prepare(model, rows, folder, **options))

    return prepared


def test_the_default_length_holds_the_longest_chat(prepare, roomy):
    rows = [QA, QA | {"question": "sea " * 3000}, QA | {"answer": "sea " * 2500}]
    tokens = prepare(rows, roomy)
    assert (len(tokens), tokens.files[0].cut) == (3, 0)
    assert tokens.recipe.options["max_length"] == max(tokens.lengths) > 3000
    assert prepare([QA], roomy).recipe.options["max_length"] == 2048


def test_documents_beside_long_chats_are_split_at_the_stored_length(prepare, roomy):
    rows = [QA | {"question": "sea " * 2500}, {"text": "moon " * 4000}]
    lengths = list((tokens := prepare(rows, roomy)).lengths)
    assert lengths == list(prepare(rows, roomy, max_length=lengths[0]).lengths)
    assert tokens.recipe.options["max_length"] == lengths[0]


@pytest.mark.parametrize("part", ["question", "answer"])
def test_rows_past_the_given_length_stop_the_run_and_the_named_length_holds_them(prepare, part):
    rows = [QA] * 8 + [QA | {part: "sea " * words} for words in (50, 70)]
    error = refusal(prepare, rows, max_length=40)
    assert "2 of 10 rows" in error.problem
    (report,) = prepare(rows, **flags_in(error.remedy, "max_length")).files
    assert (report.used, report.cut) == (10, 0)
    assert len(prepare(rows, max_length=40, **flags_in(error.remedy, "max_broken"))) >= 8


def test_rows_past_the_models_context_are_not_blamed_on_the_length(prepare):
    error = refusal(prepare, [QA, QA | {"answer": "sea " * 300}, QA | {"question": "sea " * 300}])
    assert "longer context" in error.remedy
    assert "--max-length" not in error.remedy


def test_many_unanswered_questions_stop_the_run_and_blank_rows_do_not(prepare):
    assert "3 of 5 rows" in refusal(prepare, [QA] * 2 + [QA | {"answer": ""}] * 3).problem
    assert len(prepare([QA] * 4 + [QA | {"answer": ""}])) == 4
    assert len(prepare([QA, *[{"question": "", "answer": ""}, {"text": ""}] * 5])) == 1


@pytest.mark.parametrize(
    ("name", "sound", "lost"),
    [
        ("d.csv", "t{},{}", "stolen, help,fraud"),
        ("d.csv", "t{},{}", "sea " * 300 + ",fraud"),
        ("d.jsonl", '{{"text": "t{}", "label": "{}"}}', '{"text": "a "b" c", "label": "fraud"}'),
        ("d.jsonl", '{{"text": "t{}", "label": "{}"}}', '{"text": "", "label": "fraud"}'),
    ],
    ids=["stray comma", "too long", "broken JSON", "empty"],
)
def test_a_class_that_vanishes_stops_the_run(prepare, tmp_path, name, sound, lost):
    lines = ["text,label"] * (name == "d.csv") + [sound.format(n, "ab"[n % 2]) for n in range(60)]
    (path := tmp_path / name).write_text("\n".join([*lines, lost, lost]))
    error = refusal(prepare, path)
    assert "the class 'fraud'" in error.problem
    assert len(prepare(path, **flags_in(error.remedy, "max_broken"))) == 60
    path.write_text("\n".join([*lines, lost, lost, sound.format(0, "fraud")]))
    assert len(prepare(path)) == 61


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (QA | {"hint": "Boats float."}, "hint"),
        (QA | {"rating": 2}, "rating"),
        (QA | {"options": {"beam": 2}}, "options"),
        ({"question": "Why?", "input": "Q", "output": "good"}, "question"),
        ({"messages": [ASK, GOOD | {"weight": 0.5}]}, "messages[].weight"),
        ({"messages": [ASK | {"name": "Ida"}, ASK | {"name": "Bo"}, GOOD]}, "messages[].name"),
        ({"prompt": [ASK], "completion": "good", "passage": "Boats float."}, "passage"),
        ({"prompt": "Q", "chosen": "good", "rejected": "bad", "hint": "H"}, "hint"),
        ({"text": "Boats float.", "summary": "Floating."}, "summary"),
    ],
)
def test_an_unknown_field_stops_the_run_until_the_columns_are_named(llama, prepare, row, name):
    error = refusal(prepare, [row | {"id": 1}])
    assert f"`{name}` would be left out" in error.problem
    words = shlex.split(error.remedy.partition("add ")[2].partition(". ")[0].rstrip("."))
    flags = {flag[2:].replace("-", "_"): v for flag, v in zip(words[::2], words[1::2], strict=True)}
    found = tunesmith.inspect(llama, [row], **flags)
    assert found.used == 1
    if name in row:
        without = {key: value for key, value in row.items() if key != name}
        assert found.examples == tunesmith.inspect(llama, [without]).examples


def test_the_other_remedy_puts_an_unknown_field_in_the_prompt(llama, prepare):
    rows = [QA | {"hint": "sea"}]
    remedy = refusal(prepare, rows).remedy.partition("in the prompt")[2]
    found = tunesmith.inspect(llama, rows, **flags_in(remedy, "prompt_column", "answer_column"))
    assert found.examples == tunesmith.inspect(llama, [QA | {"question": "sea\n\nQ"}]).examples


@pytest.mark.parametrize(
    "row",
    [
        QA | {"sessionId": "s", "document": "faq.pdf", "Team": "Port", "status": "approved"},
        QA | {"asked": "3/4/2026", "sender": "ida@example.com", "temperature": 0.7, "paragraph": 2},
        {"messages": [ASK | {"name": "Ida"}, GOOD | {"name": "Bot", "finish_reason": "stop"}]},
        {"text": "Boats float.", "title": "Boats", "category": "sea", "score": 2.5, "int_score": 3},
    ],
)
def test_ids_sources_dates_and_the_like_stop_nothing(llama, row):
    assert tunesmith.inspect(llama, [row]).warnings == []


def test_a_misread_file_in_a_folder_is_not_passed_over(prepare, tmp_path):
    (folder := tmp_path / "data").mkdir()
    tiny.write_rows(folder / "a.jsonl", [QA])
    tiny.write_rows(folder / "b.jsonl", [QA | {"hint": "H"}])
    assert "b.jsonl" in refusal(prepare, folder).problem


def test_only_the_named_answer_is_trained(llama, prepare):
    rows = [QA | {"approved": "sea"}, QA, QA]
    assert "it has no `approved`" in refusal(prepare, rows, answer_column="approved").problem
    assert trained(tunesmith.inspect(llama, rows, answer_column="approved")) == ["sea$"]
    rows = [{"question": "Q", "text": "sea"}]
    assert trained(tunesmith.inspect(llama, rows, answer_column="text")) == ["sea$"]
    rows = [{"messages": [ASK], "approved": "sea"}, {"messages": [ASK, GOOD]}]
    assert "have no `approved`" in refusal(prepare, rows, answer_column="approved").problem


@pytest.mark.parametrize(
    ("row", "flag"),
    [
        (
            {"text": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA"},
            "keep_special_tokens",
        ),
        ({"text": "<s>[INST] Q [/INST] A</s>"}, "keep_special_tokens"),
        (QA | {"answer": "the cafÃ©"}, "fix_text"),
    ],
)
def test_text_that_would_be_trained_wrongly_stops_the_run(prepare, row, flag):
    assert f"--{flag.replace('_', '-')}" in refusal(prepare, [row]).remedy
    assert len(prepare([row], **{flag: True})) == 1


def test_a_few_thumbs_down_make_it_kto_but_one_stray_label_does_not(prepare):
    down = [QA | {"answer": "bad", "thumbs_up": False}]
    assert prepare([QA | {"thumbs_up": True}] * 39 + down).objective == "kto"
    assert prepare([QA] * 39 + down).objective == "sft"


def rows_of(examples):
    return examples.store.column("row")[examples.numbers].tolist()


def test_the_rows_of_the_test_and_validation_splits_are_held_out(prepare):
    splits = ["train", "Test", "train", "validation", "train"]
    rows = [row | {"split": split} for row, split in zip(tiny.questions(5), splits, strict=True)]
    settings = Settings.parse({"model": "m", "eval_fraction": 0.5})
    train, held_out = RunData(tokens := prepare(rows), None).split(settings)
    assert (rows_of(train), rows_of(held_out)) == ([1, 3, 5], [2, 4])
    train, held_out = RunData.with_eval(tokens, tokens).split(settings)
    assert (rows_of(train), rows_of(held_out)) == ([1, 3, 5], [2, 4])


def test_a_stream_stops_once_too_many_of_its_later_rows_are_broken(train, tmp_path, monkeypatch):
    monkeypatch.setattr("tunesmith.data.sources.streams.WINDOW_ROWS", 8)
    lines = list(map(json.dumps, tiny.questions(24)))
    (path := tmp_path / "late.jsonl").write_text("\n".join([*lines[:8], *"{{{{", *lines[8:]]))
    options = {"rows": path, "stream": True, "batch_size": 8, "max_steps": 2, "eval_fraction": 0}
    error = refusal(train, **options)
    assert "4 of its first 16 rows" in error.problem
    assert tunesmith.resume(tmp_path / "run", max_broken=1).summary.steps == 2


def test_a_teacher_is_not_asked_a_prompt_that_lacks_a_field(llama, train):
    rows = [{"question": "Q", "article": "Boats float.", "id": 1}]
    error = refusal(train, rows=rows, teacher=llama)
    assert "would not see `article`" in error.problem
    assert "--prompt-column article,question" in error.remedy
    assert "would be left out" in refusal(train, rows=[rows[0] | QA], teacher=llama).problem


def test_a_run_holds_out_its_test_rows_at_the_length_that_they_need(train, roomy):
    long = {"question": "sea " * 2100, "answer": "good"}
    rows = [*tiny.questions(4), QA | {"split": "test"}]
    run = train(model=roomy, rows=rows, eval_data=[long, rows[0]], max_steps=1, samples=0)
    settings = (folder := RunFolder(str(run.path))).read_settings()
    examples, held_out = RunData.of_run(folder).split(settings)
    assert (rows_of(examples), rows_of(held_out)) == ([1, 2, 3, 4], [1])
    assert settings.data.max_length == held_out.longest > 2100
