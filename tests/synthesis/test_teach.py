import json
import os
import shutil

import pytest
import yaml

import tunesmith
from tests import keys, tiny
from tunesmith.cli import main
from tunesmith.config import DataOptions
from tunesmith.data.replies import holds
from tunesmith.data.sources.find import find_sources
from tunesmith.errors import DataError, Interrupted, RunError, TeacherError
from tunesmith.synthesis import anchors
from tunesmith.synthesis.material import read_material
from tunesmith.training.step import TrainStep

FACTS = ["was born in 1871.", "lived in Skarrup.", "married Emil."]
DOCUMENT = "# Ana Orm\n\nShe " + " She ".join(FACTS) + "\n"


def rows_of(folder, part):
    return [json.loads(line) for line in (folder / f"{part}.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("m"), max_position_embeddings=2048)


@pytest.fixture
def teach(student, server, tmp_path):
    (tmp_path / "ana.md").write_text(DOCUMENT)

    def run(*docs, name="run", **options):
        usual = {"teacher": server.url, "device": "cpu", "output": tmp_path / name}
        return tunesmith.teach(student, docs or [tmp_path / "ana.md"], **usual | options)

    return run


def test_recall_is_measured_on_wordings_that_were_not_trained(teach):
    run = teach(method="full", epochs=30, learning_rate=0.01, wordings=12)
    train, test, others, dropped = (
        rows_of(run.path / "lessons", part) for part in ("train", "test", "others", "dropped")
    )
    assert run.summary.recall_before == 0
    assert run.summary.recall_after >= 2 / 3
    assert (
        run.evaluate(questions=run.path / "lessons/test.jsonl").recall == run.summary.recall_after
    )
    assert run.summary.leaks_after is not None
    assert run.summary.eval_losses.keys() == {"ordinary"}

    asked = {row.get("question") for row in train}
    assert len(test) == 3
    assert not asked & {row["question"] for row in test + others}
    assert {r["answer"] for r in train if r["kind"] == "question"} == {
        f"Ana Orm {fact}" for fact in FACTS
    }
    assert all(holds(DOCUMENT, row["answer"]) for row in test)
    written = [row for row in train if row["kind"] not in ("text", "cue", "unknown")]
    assert all(row["written_by"].startswith("model: ") for row in written + test + dropped)
    assert any("Atlantis" in row["written"] for row in dropped)
    assert "Atlantis" not in str(train)


def test_the_models_own_answers_are_mixed_in(teach, student, monkeypatch):
    monkeypatch.setattr(anchors, "_whole_sentences", str)  # it writes none
    lessons = teach(write_only=True)
    train = rows_of(lessons, "train")
    for kind, tokens in [("other subject", 20), ("ordinary", 40)]:
        row = next(row for row in train if row["kind"] == kind)
        assert row["answer"] == tunesmith.generate(student, row["question"], max_new_tokens=tokens)
    others = " ".join(row["question"] for row in train if row["kind"] == "other subject")
    assert any(name in others for name in ("Mozart", "Chopin", "Liszt", "Haydn"))
    assert "Ana" not in others
    assert "Bach" not in others
    assert "Bach" in rows_of(lessons, "others")[0]["question"]


def test_edits_are_taught_and_never_lost(teach, server, tmp_path):
    lessons = teach(write_only=True)
    tiny.write_rows(lessons / "train.jsonl", tiny.questions(5))
    tiny.write_rows(lessons / "contrasts.jsonl", [])
    server.seen.clear()
    assert teach(epochs=1, batch_size=1).summary.steps == 5
    assert teach(lessons, name="again", epochs=1, batch_size=1).summary.steps == 5
    assert not server.seen

    (tmp_path / "ana.md").write_text(DOCUMENT + "She died in 1949.\n")
    with pytest.raises(RunError, match="has been edited"):
        teach(overwrite=True)
    assert len(rows_of(lessons, "train")) == 5


def test_a_changed_document_costs_only_its_new_sentences(teach, server, tmp_path):
    teach(write_only=True)
    (tmp_path / "ana.md").write_text(DOCUMENT + "She died in 1949.\n")
    server.seen.clear()
    assert "1949" in str(rows_of(teach(write_only=True), "train"))
    asked = [seen["messages"][-1]["content"] for seen in server.seen]
    assert asked
    assert all("1949" in text or "died" in text for text in asked)


def test_what_the_document_does_not_answer_is_declined_unless_that_is_switched_off(teach):
    declined, silent = (
        [row for row in rows_of(teach(**options), "train") if row["kind"] == "unknown"]
        for options in (
            {"write_only": True, "wordings": 24, "unknown_reply": "Ask Eva."},
            {"write_only": True, "name": "silent", "unknown_reply": ""},
        )
    )
    assert not silent
    assert {row["answer"] for row in declined} == {"Ask Eva."}
    assert "What are the pets of Ana Orm?" in [row["question"] for row in declined]
    assert not any(word in str(declined) for word in ("born", "lived", "married"))


def test_open_book_recall_is_measured_with_the_passage_before_training(teach):
    run = teach(max_steps=1)
    answers = json.loads((run.path / "answers.json").read_text())["answers"]
    closed, open_book = ([a for a in answers if a["kind"] == k] for k in ("question", "open_book"))
    assert [a["prompt"] for a in closed] == [a["prompt"] for a in open_book] != []
    assert all(len(a["ids"]) > len(b["ids"]) for a, b in zip(open_book, closed, strict=True))
    assert all(a["before"] is not None and a["after"] is None for a in open_book)
    assert run.summary.recall_open_book == 0


def test_a_stopped_run_that_was_moved_still_ends_with_its_recall(teach, tmp_path, monkeypatch):
    whole = teach(name="whole", max_steps=4)
    run = TrainStep.run

    def stop(self, batch):
        if batch.step == 3:
            raise Interrupted
        return run(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "run", stop)
        with pytest.raises(Interrupted):
            teach(max_steps=4)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert tunesmith.resume(moved).summary.recall_after is not None
    assert (moved / "answers.json").read_text() == (whole.path / "answers.json").read_text()


def test_the_users_rows_are_trained_as_written_and_tested_in_other_words(teach, tmp_path):
    rows = [{"Frage": "Where did Ana Orm live?", "Antwort": "Skarrup"}]
    file = tiny.write_rows(tmp_path / "own.jsonl", rows)
    run = teach(file, prompt_column="Frage", answer_column="Antwort", max_steps=1)
    train, (test,) = (rows_of(run.path / "lessons", part) for part in ("train", "test"))
    assert [train[0][key] for key in ("question", "answer", "written_by")] == [
        *rows[0].values(),
        "you",
    ]
    assert test["question"].endswith(", if you can, where did Ana Orm live?")
    assert test["answer"] == "Skarrup"


def test_a_model_that_writes_nonsense_is_named_and_nothing_is_left(student, tmp_path, capsys):
    (tmp_path / "ana.md").write_text(DOCUMENT)
    command = ["teach", student, tmp_path / "ana.md", "-o", tmp_path / "run", "--wordings", 2]
    assert main(list(map(str, command))) == 2
    assert "--teacher" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_another_local_model_can_be_the_writer(teach, student, tmp_path):
    other = shutil.copytree(student, tmp_path / "other")
    with pytest.raises(TeacherError, match="other wrote no question"):
        teach(teacher=other, wordings=1)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("empty.md", "\n", "nothing to teach"),
        ("q.jsonl", '{"question": "Who?", "answer": "I"}\n{"question": "Why?"}', "row 2"),
        ("huge.txt", "A fact. " * 600_000, "retrieval"),
    ],
    ids=["empty", "row", "huge"],
)
def test_bad_documents_are_refused_before_anything_is_sent(
    teach, server, tmp_path, name, content, problem
):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=problem):
        teach(tmp_path / name)
    assert not server.seen


def test_a_qna_file_brings_its_document_or_else_its_passages(shared, tmp_path):
    folder, options = shared / "instructlab/knowledge_chickadee", DataOptions.parse({})
    whole, named, alone = (
        read_material(find_sources(data), options, None)
        for data in (folder, folder / "qna.yaml", shutil.copy(folder / "qna.yaml", tmp_path))
    )
    assert whole == named
    assert {fact.subject for fact in whole.facts} == {"Black-capped chickadee"}
    assert len(whole.questions) == len(alone.questions) >= 15
    assert 10 < len(alone.facts) < len(whole.facts) / 2
    assert not any("wikilink" in fact.text for fact in whole.facts)


def test_a_folders_secrets_and_settings_are_neither_sent_nor_taught(teach, server, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    tokens = [keys.key(provider) for provider in ("hugging face", "openai project", "google")]
    notes = "".join(f"\nHer key is {token}.\n" for token in tokens[:2])
    (docs / "ana.md").write_text(DOCUMENT + notes + "\npass" + 'word = "tr0ub4dor3"\n')
    (docs / "faq.csv").write_text(f"question,answer\nWhich key opens the map?,{tokens[2]}\n")
    (docs / "_config.yml").write_text("theme: dark\ntitle: Notes\n")
    (docs / ".env").write_text("Word=tr0ub4dor3")
    seeds = [{"questions_and_answers": [{"question": "Who is Eva Ek?", "answer": "A cook"}]}]
    (docs / "qna.yaml").write_text(
        json.dumps({"seed_examples": seeds, "document": {"patterns": ["d/*"]}})
    )
    (tmp_path / "c.yaml").write_text("wordings: 2\nsystem: Be brief.\n")
    lessons = teach(docs, config=tmp_path / "c.yaml", write_only=True)
    written = str(server.seen) + "".join(file.read_text("utf-8") for file in lessons.iterdir())
    assert not any(secret in written for secret in ("tr0ub4dor", *tokens))
    assert "Eva Ek" in str(rows_of(lessons, "test"))


def test_a_link_beside_a_qna_file_is_followed_only_into_the_data_root(tmp_path):
    (docs := tmp_path / "docs").mkdir()
    (tmp_path / "private.md").write_text(DOCUMENT)
    (docs / "ana.md").symlink_to(tmp_path / "private.md")
    seeds = [{"questions_and_answers": [{"question": "Who is Eva Ek?", "answer": "A cook"}]}]
    qna = {"seed_examples": seeds, "document": {"patterns": ["*.md"]}}
    (docs / "qna.yaml").write_text(json.dumps(qna))
    sources = find_sources(docs / "qna.yaml")
    with pytest.raises(DataError, match="--data-root"):
        read_material(sources, DataOptions.parse({}), None)
    assert read_material(sources, DataOptions.parse({"data_root": tmp_path}), None).facts


def test_a_folders_file_that_loses_many_of_its_questions_is_refused(tmp_path):
    rows = [
        {"question": "Who is Eva Ek?", "answer": "A cook"},
        {"question": "And Bo?", "answer": ""},
    ]
    (tmp_path / "faq.json").write_text(json.dumps(rows))
    with pytest.raises(DataError, match=r"(?s)faq.json, row 2.*--max-broken 1"):
        read_material(find_sources(tmp_path), DataOptions.parse({}), None)
    rest = read_material(find_sources(tmp_path), DataOptions.parse({"max_broken": 1}), None)
    assert [question.text for question in rest.questions] == ["Who is Eva Ek?"]


def test_false_contrasts_are_only_ever_anchors(teach):
    run = teach(max_steps=1)
    contrasts = rows_of(run.path / "lessons", "contrasts")
    assert {row["answer"].partition(" ")[2] for row in contrasts} == set(FACTS)
    assert all(row["anchor"] and "Ana" not in row["question"] for row in contrasts)
    full = teach(name="full", method="full", max_steps=1)
    used = ["contrasts.jsonl" in (r.path / "config.yaml").read_text() for r in (run, full)]
    assert used == [True, False]


def test_a_taught_adapter_is_taught_further_at_its_own_alpha(teach, server, tmp_path):
    first = teach(max_steps=1, alpha=20)
    options = {"teacher": server.url, "device": "cpu", "max_steps": 1}
    second = tunesmith.teach(first.path, tmp_path / "ana.md", output=tmp_path / "next", **options)
    fresh = teach(name="fresh", max_steps=1, rank=4)
    configs = [yaml.safe_load((r.path / "config.yaml").read_text()) for r in (first, second, fresh)]
    assert [config["alpha"] for config in configs] == [20, 20, 32]
    rates = [config["learning_rate"] for config in configs]
    assert rates[0] == rates[1] != rates[2]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions")
def test_lessons_are_as_private_as_the_documents(teach, tmp_path):
    (tmp_path / "ana.md").chmod(0o600)
    run = teach(write_only=True).parent
    assert (run / ".gitignore").exists()
    assert not [path for path in (run, *run.rglob("*")) if path.stat().st_mode & 0o077]
