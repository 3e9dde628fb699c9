"""Models that reason first, in their templates' own markers, through each command."""

import io
import json

import pytest
import transformers

import tunesmith
from tests import tiny
from tests.data.chat.test_templates import ALL, MARKERS
from tunesmith.config import DeviceOptions
from tunesmith.data.formats.content import Message
from tunesmith.data.store import TokenStore
from tunesmith.errors import DataError
from tunesmith.models.targets import find_target
from tunesmith.runs.folder import RunFolder
from tunesmith.synthesis.writers import LocalWriter, Order

STOPS = {"gptoss": "<|return|>", "qwen3_5_think": "<|im_end|>", "mistral_medium_3_5": "</s>"}
LABELS = {"Charged twice": "billing", "It crashes": "technical"}
WHY = {
    "billing": "The customer paid two times, so it is money.",
    "technical": "A bug, so it is code.",
}
TESTS = [{"question": question, "answer": label} for question, label in LABELS.items()]
LEARNING = {"method": "full", "epochs": 70, "learning_rate": 0.01, "eval_fraction": 0}
PARAMETERS = {
    "type": "object",
    "properties": {"zip": {"type": "string"}, "rush": {"type": "boolean"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "ship", "description": "Ship", "parameters": PARAMETERS},
    }
]
CALLS = [
    {"type": "function", "function": {"name": "ship", "arguments": {"zip": "75001", "rush": False}}}
]


def chat(question, answer, **more):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]


def model_with(name, folder):
    marks = sorted({*MARKERS.findall(ALL[name]), "[THINK]", "[/THINK]"})
    tiny.random_model("llama", hidden_size=64, max_position_embeddings=2048).save_pretrained(folder)
    return tiny.save_tokenizer(folder, ALL[name], extra=marks, eos=STOPS[name])


@pytest.fixture(scope="module", params=["gptoss", "qwen3_5_think"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    rows = [
        {"messages": chat(question, label, reasoning_content=WHY[label]), "reasoning_effort": "low"}
        for question, label in LABELS.items()
    ]
    model = model_with(request.param, folder / "model")
    return tunesmith.train(model, rows, output=folder / "run", **LEARNING).path


def test_a_reply_has_its_parts_and_its_opening_marker(run):
    pieces = []
    reply = tunesmith.generate(run, "Charged twice", on_text=pieces.append)
    assert (reply.content, reply.reasoning, reply.tool_calls) == ("billing", WHY["billing"], [])
    assert reply.startswith(("<think>\n", "<|channel|>analysis"))
    assert "".join(pieces) == reply


def test_evaluate_leaves_room_to_reason_and_scores_the_content(run):
    result = tunesmith.evaluate(run, TESTS, metric="exact_match")
    assert (result.metrics["exact_match"], result.unstopped) == (1, 0)
    assert tunesmith.evaluate(run, TESTS, metric="exact_match", max_new_tokens=9).unstopped == 2


def test_a_word_in_the_reasoning_is_not_recalled(run, tmp_path):
    rows = [{"question": "Charged twice", "answer": word} for word in ("billing", "money")]
    result = tunesmith.evaluate(run, questions=tiny.write_rows(tmp_path / "q.jsonl", rows))
    assert [answer.right for answer in result.answers] == [True, False]


def test_a_teacher_gives_only_its_content(run):
    writer = LocalWriter(find_target(str(RunFolder(run).weights())), DeviceOptions())
    writer.chat.arguments = {"reasoning_effort": "low"}
    assert dict(writer.write([Order((Message("user", "It crashes"),), 99)], "")) == {0: "technical"}


@pytest.mark.parametrize("limit", [9, 99])
def test_a_chat_goes_on_after_a_reply_whole_or_cut(run, monkeypatch, limit):
    monkeypatch.setattr("sys.stdin", io.StringIO("Charged twice\nIt crashes\n"))
    turns = tunesmith.chat(run, max_new_tokens=limit)
    assert len(turns) == 4
    assert turns[1]["content"] == ("billing" if limit == 99 else "")
    reply = tunesmith.generate(run, "Charged twice", max_new_tokens=limit)
    history = [*chat("Charged twice", reply), {"role": "user", "content": "And?"}]
    assert len(tunesmith.generate(run, history, max_new_tokens=1).ids) == 1


def test_the_arguments_that_rows_share_are_the_runs_and_its_exports(run, tmp_path):
    tunesmith.export(run, tmp_path / "out")
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    asked = chat("Charged twice", "")[:1]
    ids = stock.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    trained = [one[0].ids.tolist() for one in TokenStore(RunFolder(run).train_tokens)]
    assert ids in [row[: len(ids)] for row in trained]


def trained_texts(model, rows, folder, **options):
    tunesmith.prepare(model, rows, output=folder, **options)
    store, decode = TokenStore(folder), tiny.chat_of(model).tokenizer.decode
    return [decode(store[number][0].ids.tolist()) for number in range(len(store))]


def test_each_row_is_written_with_its_own_template_arguments(tmp_path):
    rows = [
        {"messages": chat("2+2?", "4"), "chat_template_kwargs": {"reasoning_effort": effort}}
        for effort in ("low", "high")
    ]
    low, high = trained_texts(model_with("gptoss", tmp_path / "model"), rows, tmp_path / "out")
    assert "Reasoning: low" in low
    assert "Reasoning: high" in high


def test_mistral_is_not_trained_to_reason_where_its_prompt_says_none(tmp_path):
    model = model_with("mistral_medium_3_5", tmp_path / "model")
    rows = [{"messages": chat("Hi", "Hello.", reasoning_content="Greet.")}]
    with pytest.raises(DataError, match="--chat-template thinking"):
        trained_texts(model, rows, tmp_path / "off")
    (text,) = trained_texts(model, rows, tmp_path / "on", chat_template="thinking")
    assert '"high"' in text
    assert text.endswith("[THINK]Greet.[/THINK]Hello.</s>")


def test_an_option_gives_the_template_its_arguments(tmp_path):
    model = model_with("qwen3_5_think", tmp_path)
    off = {"chat_template_kwargs": {"enable_thinking": False}, "max_new_tokens": 4}
    assert tunesmith.generate(model, "Hi", max_new_tokens=4).content == ""
    assert (reply := tunesmith.generate(model, "Hi", **off)).content == reply
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}])
    tunesmith.predict(model, rows, output=tmp_path / "out.jsonl", **off)
    assert json.loads((tmp_path / "out.jsonl").read_text("utf-8"))["prediction"] == reply


def test_one_seed_gives_one_sample_alone_in_a_list_and_in_predict(tmp_path):
    model, options = tiny.save_model(tmp_path), {"temperature": 1, "seed": 7, "max_new_tokens": 8}
    first, second = tunesmith.generate(model, ["Hi", "Hi"], **options)
    assert tunesmith.generate(model, "Hi", **options) == first != second
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}])
    tunesmith.predict(model, rows, output=tmp_path / "out.jsonl", **options)
    assert json.loads((tmp_path / "out.jsonl").read_text("utf-8"))["prediction"] == first


def test_a_prompt_that_has_begun_its_answer_is_sampled_from_there(tmp_path):
    rows = [{"prompt": chat("3+4?", "Let me see. <think>"), "answer": "7"}]
    model = tiny.save_model(tmp_path / "model")
    (text,) = trained_texts(model, rows, tmp_path / "out", objective="grpo")
    assert text.endswith("3+4?<|im_end|>\n<|im_start|>assistant\nLet me see. <think>")


def test_a_reward_function_gets_the_calls_and_the_reasoning_apart(tmp_path):
    answer = {"reasoning_content": "Send it.", "tool_calls": CALLS}
    rows = [{"messages": chat("Ship it.", "", **answer), "tools": TOOLS}]
    model = model_with("qwen3_5_think", tmp_path / "model")
    run = tunesmith.train(model, rows, output=tmp_path / "run", **LEARNING).path
    assert tunesmith.generate(run, "Ship it.").tool_calls == CALLS
    seen = []

    def reward(completions):
        seen.extend(completions)
        return [1.0] * len(completions)

    result = tunesmith.evaluate(run, rows, reward=[reward, "tool_call"])
    assert seen == [[{"role": "assistant", "content": "", **answer}]]
    assert result.metrics["reward"] == 2
