import pytest
import torch

import tunesmith
from tests import tiny
from tunesmith import storage
from tunesmith.errors import ModelError
from tunesmith.models.targets import find_target
from tunesmith.models.weights import embeddings
from tunesmith.models.weights.embeddings import unlearned

START, END = 2, 3
ROW = [{"question": "2+2=", "answer": "4"}]


def zeros(table):
    table[[START, END]] = 0


def one_spot(table):
    table[[END, 400, 401]] = table[400] + 0.01 * table[[END, 400, 401]]


def mean(table):
    table[END] = (table.sum(0) - table[END]) / (len(table) - 1)


def base_model(folder, spoil, **changes):
    model = tiny.random_model("llama", **changes)
    with torch.no_grad():
        spoil(model.get_output_embeddings().weight)
    model.save_pretrained(folder)
    return tiny.save_tokenizer(folder)


@pytest.mark.parametrize(
    ("spoil", "changes", "expected"),
    [
        (lambda table: None, {}, []),
        (zeros, {}, [START, END]),
        (one_spot, {"tie_word_embeddings": False}, [END]),
        (one_spot, {"eos_token_id": END}, []),
        (mean, {"eos_token_id": END}, [END]),
    ],
)
def test_rows_that_were_never_learned_are_found(tmp_path, spoil, changes, expected):
    model = find_target(str(base_model(tmp_path, spoil, **changes))).base
    assert unlearned(model, [START, END], END) == expected


def test_only_a_finished_measurement_is_cached_and_only_for_this_code(tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    model = find_target(str(base_model(tmp_path, zeros))).base
    with monkeypatch.context() as patch:
        patch.setattr(embeddings, "_measure", out_of_memory)
        with pytest.raises(MemoryError):
            unlearned(model, [START], END)
    assert unlearned(model, [START], END) == [START, END]

    monkeypatch.setattr(embeddings, "_measure", out_of_memory)
    assert unlearned(model, [START], END) == [START, END]
    monkeypatch.setattr(storage, "code_digest", lambda: "another release")
    with pytest.raises(MemoryError):
        unlearned(model, [START], END)


def test_such_a_model_gets_markers_that_it_knows_and_ends_its_turn(train, tmp_path, told):
    model = base_model(tmp_path / "base", zeros)
    run = train(model=model, rows=ROW, max_steps=60)
    assert "<|im_start|> and <|im_end|>, which" in told.text
    assert START not in tunesmith.inspect(model, ROW).examples[0].ids
    reply = tunesmith.generate(run.export(tmp_path / "export"), "2+2=")
    assert (reply, reply.stopped) == ("4", True)


def test_weights_that_arrive_after_the_plan_are_looked_at_too(train, tmp_path, monkeypatch):
    model, fetched = base_model(tmp_path / "base", zeros), []
    source = type(find_target(str(model)).base)
    stock = source.weight_files
    monkeypatch.setattr(source, "is_downloaded", property(lambda _: bool(fetched)))
    monkeypatch.setattr(source, "weight_files", lambda self: fetched.append(1) or stock(self))
    run = train(model=model, rows=ROW)
    assert "chatml = false" in (run.path / "adapter/chat_template.jinja").read_text()


def test_such_markers_are_kept_by_name_only_where_their_rows_can_learn(train, tmp_path):
    options = {"model": base_model(tmp_path / "base", zeros), "chat_template": "chatml"}
    with pytest.raises(ModelError, match="--method full, or use --chat-template plain"):
        train(rows=ROW, **options)
    reply = train(rows=ROW, method="full", max_steps=60, **options).generate("2+2=")
    assert (reply, reply.stopped) == ("4", True)


@pytest.mark.real_model
@pytest.mark.parametrize(("name", "expected"), [(tiny.SMOL, []), (tiny.SMOL[:-9], [2])])
def test_smollm2_learned_its_stop_only_in_instruction_tuning(name, expected, monkeypatch):
    model = find_target(name).base
    monkeypatch.setattr(type(model), "stop_ids", [])  # so that the rows alone decide
    assert unlearned(model, [1, 2], 2) == expected
