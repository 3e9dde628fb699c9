"""A run remembers how its rows became prompts, and every command follows that."""

import json

import pytest
import transformers

import tunesmith
from tests import tiny
from tests.test_same_prompt import TOOLS, asked  # noqa: F401
from tunesmith.data.prompting import RECORD, Prompting
from tunesmith.errors import DataError, ModelError

ROWS, NEW = tiny.tickets(14)[:12], tiny.tickets(14)[12:]
A = [{"text": "A"}]
OTHERS = {"question": "How did we do?", "system": "Shout.", "context": "A survey.", "notes": "Hm"}


@pytest.fixture(scope="module")
def classifier(llama, tmp_path_factory):
    options = {"max_steps": 1, "samples": 0, "output": tmp_path_factory.mktemp("classifier")}
    return tunesmith.train(llama, ROWS, system="Sort it.", rank=4, **options)


@pytest.fixture
def prompts(asked, llama, tmp_path):  # noqa: F811
    """The prompts that `predict` makes of some rows, as text."""

    def of(target, rows, **options):
        usual = {"max_new_tokens": 1, "overwrite": True}
        ids = asked(tunesmith.predict, target, rows, tmp_path / "out.jsonl", **usual | options)
        return sorted(map(tiny.chat_of(llama).tokenizer.decode, ids))

    return of


def chatml(system, text):
    opening = f"<|im_start|>system\n{system}<|im_end|>\n" * bool(system)
    return f"{opening}<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def as_released(run):
    """Make a run as releases before the record left it: with a bare template, and no counts."""
    trained = Prompting.read(folder := run.path / "adapter")
    tiny.chat_of(folder).tokenizer.save(folder, trained.template)
    (folder / RECORD).unlink()
    index = json.loads((path := run.path / "tokens/train/store.json").read_text())
    for report in index["files"]:
        del report["prompt_fields"], report["systems"], report["tool_lists"]
    path.unlink()
    path.write_text(
        json.dumps({k: v for k, v in index.items() if k not in ("digest", "checksums")})
    )
    return run.path


def test_other_columns_stay_out_of_the_prompt(classifier, prompts, asked):  # noqa: F811
    survey = [OTHERS | row for row in NEW]
    assert prompts(classifier, survey) == [chatml("Sort it.", row["text"]) for row in NEW]
    assert asked(classifier.evaluate, survey) == asked(classifier.evaluate, NEW)


def test_a_file_without_the_runs_column_is_refused_and_its_flag_works(classifier, prompts):
    rows = [{"id": 1, "question": "Why?", "context": "So."}]
    with pytest.raises(DataError, match=r"from text, and .*\n.*--prompt-column question"):
        prompts(classifier, rows)
    assert prompts(classifier, rows, prompt_column="question") == [chatml("Sort it.", "Why?")]
    assert prompts(classifier, [{"message": "Why?"}]) == [chatml("Sort it.", "Why?")]


def test_a_row_without_the_column_is_not_answered_from_another(classifier, prompts):
    rows = [{"text": "This"}, {"text": "", "question": "That"}, {"question": "That"}]
    assert prompts(classifier, rows, max_broken=1) == [chatml("Sort it.", "This")]


def test_a_passage_that_every_row_had_is_needed(train, prompts):
    rows = [row | {"context": f"Page {n}."} for n, row in enumerate(tiny.questions(8))]
    run = train(rows=rows, max_steps=1)
    assert prompts(run, rows[:1]) == [chatml("", f"Page 0.\n\n{rows[0]['question']}")]
    with pytest.raises(DataError, match="from context and question"):
        prompts(run, tiny.questions(2))


def test_a_run_on_chats_takes_a_tables_one_text_column(train, prompts):
    turns = [[("user", row["text"]), ("assistant", row["label"])] for row in ROWS]
    chats = [{"messages": [{"role": r, "content": c} for r, c in one]} for one in turns]
    run = train(rows=chats, max_steps=1)
    assert prompts(run, [{"id": 7, "ticket": "Late", "system": "Shout."}]) == [chatml("", "Late")]
    with pytest.raises(DataError, match="not clear which is the prompt"):
        prompts(run, [{"question": "How?", "text": "Late"}])


def test_another_system_prompt_or_none_can_be_given(classifier, prompts, tmp_path):
    assert prompts(classifier, A, system="") == [chatml("", "A")]
    for name, system in {"other": "Shout.", "none": ""}.items():
        exported = classifier.export(tmp_path / name, system=system, check=False)
        render = transformers.AutoTokenizer.from_pretrained(exported).apply_chat_template
        text = render(
            [{"role": "user", "content": "A"}], add_generation_prompt=True, tokenize=False
        )
        assert [text] == prompts(exported, A) == [chatml(system, "A")]


def test_system_prompts_that_differ_are_said_to_and_none_is_added(train, prompts, told):
    rows = [row | {"system": f"You are number {n % 3}."} for n, row in enumerate(ROWS)]
    run = train(rows=rows, max_steps=1)
    assert "rows have different system prompts" in told.text
    assert prompts(run, rows[:1]) == [chatml("You are number 0.", rows[0]["text"])]
    assert "so none is added" not in told.text
    assert prompts(run, A) == [chatml("", "A")]
    assert "so none is added" in told.text


def test_one_mistyped_system_prompt_does_not_lose_the_rest(train, prompts):
    rows = [row | {"system": "Sort it." if n else "Sort ti."} for n, row in enumerate(ROWS)]
    assert prompts(train(rows=rows, max_steps=1), A) == [chatml("Sort it.", "A")]


@pytest.mark.parametrize("kind", ["adapter", "hf"])
def test_training_further_keeps_the_system_prompt_once(classifier, train, prompts, tmp_path, kind):
    run = train(model=classifier.export(tmp_path / "start", to=kind), rows=NEW, max_steps=1)
    assert prompts(run, A) == [chatml("Sort it.", "A")]
    assert (run.path / "adapter/chat_template.jinja").read_text().count("Sort it.") == 1


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_every_objective_keeps_its_system_prompt(train, prompts, objective):
    dpo = {"chosen": "sea", "rejected": "moon"}, {}
    grpo = {"answer": "sea"}, {"reward": "exact_match", "generations": 2, "max_new_tokens": 2}
    beside, options = {"dpo": dpo, "grpo": grpo}[objective]
    rows = [{"system": "Sort it.", "prompt": row["text"]} | beside for row in ROWS]
    run = train(rows=rows, max_steps=1, **options)
    assert prompts(run, [{"prompt": "A", "text": "B"}]) == [chatml("Sort it.", "A")]


def test_a_run_of_an_earlier_release_gets_its_record_from_its_tokens(train, prompts, tmp_path):
    rows = [row | {"system": "Sort it.\n\nNow.", "tools": TOOLS} for row in ROWS]
    base = tiny.save_model(tmp_path / "base", max_position_embeddings=1024)
    run = train(model=base, rows=rows, max_steps=1, chat_template="builtin")
    survey = [OTHERS | row | {"system": None} for row in NEW]
    (first, _) = expected = prompts(run, survey)
    assert "Sort it.\n\nNow." in first
    assert json.dumps(TOOLS[0]) in first
    assert prompts(old := as_released(run), survey) == expected
    assert prompts(tunesmith.export(old, tmp_path / "hf", check=False), survey) == expected


def test_shared_tools_are_offered_unless_others_or_none_are_given(train, asked, tmp_path):  # noqa: F811
    base = tiny.save_model(tmp_path / "base", max_position_embeddings=1024)
    rows = [row | {"tools": TOOLS} for row in ROWS]
    run = train(model=base, rows=rows, max_steps=1, chat_template="builtin")
    other = json.loads(json.dumps(TOOLS).replace("Where", "Whither"))

    def prompt(**given):
        (ids,) = asked(run.generate, "A", max_new_tokens=1, **given)
        return tiny.chat_of(base).tokenizer.decode(ids)

    assert json.dumps(TOOLS[0]) in prompt()
    assert prompt(tools=other) == prompt().replace("Where", "Whither")
    assert prompt(tools=[]) == chatml("", "A")


def test_an_export_decodes_greedily_as_its_verdict_did(train, tmp_path):
    base = tiny.save_model(tmp_path / "base")
    sampling = transformers.GenerationConfig(
        do_sample=True, temperature=5.0, repetition_penalty=9.0
    )
    sampling.save_pretrained(base)
    run = train(model=base)
    stock = transformers.AutoTokenizer.from_pretrained(folder := run.export(tmp_path / "hf"))
    turns = [{"role": "user", "content": "A"}]
    inputs = stock.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = tiny.load_stock(folder).generate(**inputs, max_new_tokens=6)[0].tolist()
    assert ids[len(inputs["input_ids"][0]) :] == list(run.generate("A", max_new_tokens=6).ids)


def test_a_damaged_record_says_what_to_do(train):
    (record := train(max_steps=1).path / "adapter" / RECORD).write_text("{")
    with pytest.raises(ModelError, match="Delete it"):
        tunesmith.generate(record.parents[1], "A")
    record.unlink()
    assert tunesmith.generate(record.parents[1], "A", max_new_tokens=1).ids
