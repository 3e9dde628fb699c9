"""Schemas and labels through `generate`, `chat` and `predict`, with and without reasoning."""

import io
import json
import shlex
from contextlib import suppress
from typing import Literal

import jsonschema
import pydantic
import pytest

import tunesmith
from tests import tiny
from tests.prediction.test_predict import EXACT, lines, no_weights  # noqa: F401
from tunesmith import storage
from tunesmith.cli import main
from tunesmith.config import DataOptions
from tunesmith.data.sources.find import require_sources
from tunesmith.errors import ConfigError, Interrupted, StorageError
from tunesmith.prediction.job import PredictJob
from tunesmith.prediction.journal import Outcome, journal_for
from tunesmith.reports.outcome import describe

ROWS = [{"question": row["text"]} for row in tiny.tickets(4)]
LEARNING = {"method": "full", "learning_rate": 0.01, "samples": 0, "preserve": 0, **EXACT}


class Sighting(pydantic.BaseModel):
    where: Literal["sea", "moon"]
    count: int = pydantic.Field(ge=0, le=99)


SCHEMA = Sighting.model_json_schema()


@pytest.fixture(scope="module")
def model(llama):
    return tunesmith.load(llama, **EXACT)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return tmp_path / "schema.json"


def test_a_schema_is_a_file_json_a_dict_or_a_pydantic_model(model, file):
    kinds = (file, str(file), json.dumps(SCHEMA), SCHEMA, Sighting)
    (reply,) = {model.generate(ROWS[0]["question"], schema=one) for one in kinds}
    assert reply.stopped
    Sighting.model_validate_json(reply)
    assert model.predict(ROWS[:1], schema=Sighting) == [ROWS[0] | {"prediction": reply.lstrip()}]
    for continued in model.generate(["The sea", "A moon"], schema=Sighting, raw=True):
        Sighting.model_validate_json(continued)


def test_the_commands_take_a_schema(llama, file, capsys, monkeypatch):
    assert main(["generate", str(llama), "Where?", "--schema", str(file)]) == 0
    Sighting.model_validate_json(capsys.readouterr().out)
    monkeypatch.setattr("sys.stdin", io.StringIO("Where?\nAnd then?\n"))
    _, first, _, second = tunesmith.chat(llama, schema=file)
    for turn in (first, second):
        Sighting.model_validate_json(turn["content"])


def test_a_reply_that_is_cut_says_so(model, told):
    assert not model.generate("Where?", schema=Sighting, max_new_tokens=4).stopped
    assert all(
        row["prediction_cut"] for row in model.predict(ROWS, schema=SCHEMA, max_new_tokens=4)
    )
    assert "4 replies were cut" in told.text


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"schema": "gone.json"}, "No such file"),
        ({"schema": "{type: object}"}, "double quotes"),
        ({"schema": {"name": "string"}}, "should be a JSON Schema"),
        ({"schema": int}, "should be a JSON Schema"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": SCHEMA, "known_schema": True}, "Two schemas"),
        ({"known_schema": True}, r"not a run.*\n.*--schema FILE"),
    ],
)
def test_a_bad_schema_is_refused_before_the_model_loads(llama, options, reason):
    for command, given in (("generate", ["Where?"]), ("predict", [ROWS]), ("chat", [])):
        with pytest.raises(ConfigError, match=reason):
            getattr(tunesmith, command)(llama, *given, **options)
    with pytest.raises(ConfigError, match="labels or to a schema"):
        tunesmith.predict(llama, ROWS, labels=["a", "b"], schema=SCHEMA)


def test_a_reply_that_is_begun_takes_no_schema(model):
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "At"}]
    with pytest.raises(ConfigError, match="prompt has begun"):
        model.generate(chat, schema=Sighting)


def test_a_job_goes_on_only_with_the_same_schema(model, file, tmp_path, monkeypatch):
    def stop(*_):
        raise Interrupted("Stopped.")

    out = tmp_path / "out.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(PredictJob, "_write", stop)
        with pytest.raises(Interrupted):
            model.predict(ROWS, out, schema=file)
    file.write_text(
        json.dumps(SCHEMA | {"properties": dict(reversed(SCHEMA["properties"].items()))})
    )
    for changed in ({"schema": file}, {}, {"schema": Sighting, "top_k": 3}):
        with pytest.raises(StorageError, match="of another model, data or options"):
            model.predict(ROWS, out, **changed)
    assert model.predict(ROWS, out, schema=Sighting).resumed == len(ROWS)


def test_a_journal_from_before_the_newer_options_resumes(model, tmp_path):
    data, out = tiny.write_rows(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"
    options = dict.fromkeys(["system", "seed", "subset", "split", "encoding", "prompt_column"])
    options |= {"max_new_tokens": 3, "temperature": 0.0, "top_p": 1.0, "labels": None}
    options |= dict.fromkeys(["raw", "fetch_images", "known_labels"], False)
    saved, (source,) = model._saved, require_sources(data, DataOptions.parse({}))
    job = storage.digest(saved.target.identity, saved.chat.source, [source.fingerprint()], options)
    with suppress(Interrupted), journal_for(out, job, overwrite=False) as journal:
        journal.add(1, Outcome("As it was."))
        raise Interrupted
    assert model.predict(data, out, max_new_tokens=3).resumed == 1
    assert lines(out)[1]["prediction"] == "As it was."


def test_a_run_on_json_offers_its_schema(train, tmp_path):
    rows = [
        {"question": row["text"], "answer": json.dumps({"place": row["label"], "is_far": n > 4})}
        for n, row in enumerate(tiny.tickets(12))
    ]
    run = train("a run", rows=rows)
    saved = run.path / "answer-schema.json"
    schema = json.loads(saved.read_text())
    assert schema["properties"] == {"place": {"type": "string"}, "is_far": {"type": "boolean"}}

    # The barely trained model would not end a free string, so the user's edit limits it.
    schema["properties"]["place"]["maxLength"] = 3
    saved.write_text(json.dumps(schema))
    names = {
        "FILE": tiny.write_rows(tmp_path / "in.jsonl", ROWS),
        "out.jsonl": tmp_path / "o.jsonl",
    }
    _, *words = shlex.split(describe(run.summary, run.path).rpartition(": ")[2])
    assert main([str(names.get(word, word)) for word in words]) == 0
    for row in lines(tmp_path / "o.jsonl"):
        jsonschema.validate(json.loads(row["prediction"]), schema)

    saved.unlink()  # as in a run of an earlier release
    assert run.generate("Where?", known_schema=True, max_new_tokens=30).lstrip().startswith("{")
    other = train("other")
    assert "Schema" not in describe(other.summary, other.path)
    with pytest.raises(ConfigError, match="answers are not JSON"):
        other.generate("Where?", known_schema=True)


def test_labels_and_schemas_follow_the_reasoning_that_a_run_was_taught(llama, tmp_path):
    """Every row has a reasoning of its own, so the answers repeat only in their content."""
    tickets = tiny.tickets(24, ('"sea"', '"moon"'))
    answers = [
        {"role": "assistant", "content": row["label"], "reasoning_content": row["text"][8:]}
        for row in tickets
    ]
    rows = [
        {"messages": [{"role": "user", "content": row["text"]}, answer]}
        for row, answer in zip(tickets, answers, strict=True)
    ]
    options = {"max_steps": 150, "batch_size": 8, "eval_fraction": 0, **LEARNING}
    run = tunesmith.train(llama, rows, output=tmp_path / "run", **options)
    free = run.predict(rows)
    assert [row["prediction"] for row in free] == [row["label"] for row in tickets]
    assert all(" of the " in row["prediction_reasoning"] for row in free)

    exported = tunesmith.load(run.export(tmp_path / "exported", check=False), **EXACT)
    for found in (
        run.predict(rows, known_labels=True),
        exported.predict(rows, labels=['"moon"', '"sea"']),
        exported.predict(rows, schema={"type": "string"}),
    ):
        assert min(row.pop("prediction_probability", 1) for row in found) > 0.9
        assert found == free
    (cut,) = run.predict(rows[:1], known_labels=True, max_new_tokens=1)
    assert (cut["prediction"], cut["prediction_probability"]) == ("", None)
    assert cut["prediction_cut"]
