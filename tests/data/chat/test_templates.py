import datetime
import json
import re
from itertools import groupby
from pathlib import Path

import pytest
import transformers
import trl

import tunesmith
from tests import tiny
from tests.data.rows import contents, turn
from tunesmith.data.chat import templates
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.tokenize.examples import encode_conversation
from tunesmith.errors import ConfigError, DataError

STOCK = {
    path.stem: path.read_text("utf-8")
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
    if "_training" not in path.stem
}
ALL = STOCK | {"our_plain": templates.PLAIN, "our_chatml": templates.CHATML}
MARKERS = re.compile(r"<[|｜][^<>\s]+[|｜]>|<\w+_of_(?:turn|utterance)>|<\|\w+>|<\w+\|>")  # noqa: RUF001

PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": "Its"}}}
FUNCTION = {"name": "forecast", "description": "Schema?", "parameters": PARAMETERS}
CALL = {"name": "forecast", "arguments": {"town": "Tromsø"}}
CALLS = [{"id": "abcdefghi", "type": "function", "function": CALL}]
REPLY = turn("tool", "Sleet?", name="forecast", tool_call_id="abcdefghi")
ASK = [turn("user", text) for text in ("Who?", "Where?", "What?")]
SAY = [turn("assistant", text) for text in ("One1", "Two2", "Three3")]
# All that is not to be trained ends in a question mark.
ROWS = {
    "turns": {"messages": [ASK[0], SAY[0], ASK[1], SAY[1], ASK[2], SAY[2]]},
    "system": {"messages": [turn("system", "Zebra?"), ASK[0], SAY[0]]},
    "reasoning": {
        "messages": [
            *(ASK[0], SAY[0] | {"reasoning_content": "Muse1"}),
            *(ASK[1], SAY[1] | {"reasoning_content": "Muse2"}),
        ]
    },
    "tools": {
        "messages": [ASK[0], turn("assistant", "", tool_calls=CALLS), REPLY, SAY[0]],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
}
LEARNED = {
    "turns": [["One1"], ["Two2"], ["Three3"]],
    "system": [["One1"]],
    "reasoning": [["Muse1", "One1"], ["Muse2", "Two2"]],
    "tools": [["forecast", "town", "Tromsø"], ["One1"]],
}
# These have no system turn, have reasoning switched off, or write no tool list or no calls.
REFUSED = {
    "turns": "",
    "system": "gemma mistral_v3",
    "reasoning": """
        deepseekv3_v5 deepseekv3_v6 gemma4_v10 gemma4_v6 gemma4_v7 gemma4_v8 gemma4_v9
        laguna laguna_v2 laguna_v3 mistral_medium_3_5 mistral_medium_3_5_v2 qwen3_5_nothink
    """,
    "tools": """
        cohere cohere2 deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3 deepseekv3_v2
        deepseekv3_v3 deepseekv3_v4 deepseekv3_v5 deepseekv3_v6 gemma gemma3 idefics2
        idefics3 lfm2 lfm2_v3 llama3 llama3_1_v2 llava_next mistral mistral_v2 mistral_v3
        olmo3_think olmo3_think_v2 olmo3_think_v3 phi3 phi3_5 phi4 phi4_mini
        phi4_mini_reasoning qwen2 qwen2_5_vl qwen2_base smollm2 smolvlm smolvlm_v2
    """,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    marks = sorted({mark for template in ALL.values() for mark in MARKERS.findall(template)})
    return tiny.save_tokenizer(tmp_path_factory.mktemp("marks"), extra=marks)


@pytest.fixture(scope="module")
def stock(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def chat_with(folder):
    tokenizer = tiny.chat_of(folder).tokenizer
    return lambda name, *stops: ChatFormat(
        tokenizer, [tokenizer.control[stop] for stop in stops], ALL.get(name, name)
    )


def trained_turns(chat, row):
    """The ids before each run of trained tokens, and its text."""
    (example,) = encode_conversation(*contents(row), chat, 10**6, False).examples
    turns = []
    for sequence in example:
        for trained, places in groupby(range(len(sequence)), sequence.trained.__getitem__):
            first, *_, last = 2 * list(places)
            if trained:
                text = chat.tokenizer.decode(sequence.ids[first : last + 1])
                turns.append((sequence.ids[:first].tolist(), text))
    return turns


def ways_to_give(messages):
    """The forms in which a user may have to hand these to `apply_chat_template`."""
    text = json.dumps(messages, ensure_ascii=False)
    arguments = json.dumps(CALL["arguments"], ensure_ascii=False)
    quoted = json.loads(text.replace(arguments, json.dumps(arguments)))
    inline = [
        turn(m["role"], f"<think>\n{m['reasoning_content']}\n</think>\n\n{m['content']}")
        if "reasoning_content" in m
        else m
        for m in messages
    ]
    renamed = json.loads(text.replace('"reasoning_content"', '"thinking"'))
    for form in (messages, quoted, inline, *[renamed] * (renamed != messages)):
        yield form
        yield [m | {"content": m["content"] or None} for m in form]
        yield [m | {"content": [{"type": "text", "text": m["content"]}]} for m in form]


def as_in_use(stock, name, turns, tools, prompt):
    """What the stock template adds for the last turn, if some form of the others gives `prompt`."""
    for messages in ways_to_give(turns):
        options = {"tools": tools, "chat_template": ALL[name], "tokenize": False}
        try:
            text = stock.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
            whole = stock.apply_chat_template(messages, **options)
        except Exception:
            continue
        if stock.encode(text) == prompt:
            yield whole[len(text) :] if whole.startswith(text) else None


@pytest.mark.parametrize("kind", ROWS)
def test_each_stock_template_passes_or_is_refused_by_name(chat_with, stock, kind, subtests):
    row, refused = ROWS[kind], []
    answers = [i for i, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    for name in ALL:
        chat = chat_with(name)
        try:
            turns = trained_turns(chat, row)
        except RenderError as error:
            refused.append((name, error.remedy))
            continue
        with subtests.test(name):
            stops = tuple(chat.tokenizer.decode([id_]) for id_ in chat.stop_ids)
            for (prompt, text), index, words in zip(turns, answers, LEARNED[kind], strict=True):
                history = row["messages"][:index]
                given = row["messages"][: index + 1]
                added = list(as_in_use(stock, name, given, row.get("tools"), prompt))
                assert added
                # Some leave the stop to the next turn, and some strip what must be learned.
                if whole := [one for one in added if one and all(w in one for w in words)]:
                    assert any(one.startswith(text) or text == one + stops[0] for one in whole)
                assert not any(stop in text[:-1] for stop in stops)
                assert re.search(".*".join(words), text, re.DOTALL)
                assert "?" not in text
                assert "\\" not in text
                assert text.endswith(stops)
                shown = chat.tokenizer.decode(prompt)
                assert all(m["content"] in shown for m in history if "?" in m["content"])
                assert shown.count("Zebra?") == (kind == "system")
                assert ("Schema?" in shown) == (kind == "tools")
                turn_ = shown.rpartition("?")[2] + text
                assert turn_.count("<think>") <= turn_.count("</think>") <= 1
    assert all("--chat-template" in remedy for _, remedy in refused)
    assert [name for name, _ in refused] == REFUSED[kind].split()


@pytest.mark.parametrize(
    ("name", "declared", "call", "answer"),
    [
        ("llama3_1", (), "}}<|eot_id|>", "One1<|eot_id|>"),
        ("qwen3", (), "</tool_call><|im_end|>", "One1<|im_end|>"),
        ("gptoss", (), "}<|call|>", "One1<|return|>"),
        ("gemma4", (), "<tool_call|><|tool_response>", "One1<turn|>"),
        ("glm4moe", ("<|user|>", "<|observation|>"), "call><|observation|>", "One1<|user|>"),
        ("inkling", (), "<|content_model_end_sampling|>", "<|content_model_end_sampling|>"),
    ],
)
def test_a_call_and_an_answer_each_end_on_their_own_stop(chat_with, name, declared, call, answer):
    (_, first), (_, second) = trained_turns(chat_with(name, *declared), ROWS["tools"])
    assert (first[-len(call) :], second[-len(answer) :]) == (call, answer)


@pytest.mark.parametrize(
    ("name", "declared", "stop"),
    [
        ("llama3_1_v2", (), "<|eot_id|>"),
        ("gemma3", (), "<end_of_turn>"),
        ("phi3", (), "<|end|>"),
        ("phi4_mini", (), "<|end|>"),
        ("mistral", (), "</s>"),
        ("cohere2", ("<|END_OF_TURN_TOKEN|>",), "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    ],
)
def test_an_answer_ends_on_its_template_s_stop(chat_with, name, declared, stop):
    turns = trained_turns(chat_with(name, *declared), ROWS["turns"])
    assert [text.strip() for _, text in turns] == [say["content"] + stop for say in SAY]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "llama3"])
def test_reasoning_has_one_opening_tag_and_one_closing_tag(chat_with, name):
    chat = chat_with(name)
    for number, (prompt, text) in enumerate(trained_turns(chat, ROWS["reasoning"])):
        written = chat.tokenizer.decode(prompt).rpartition("?")[2] + text
        expected = f"<think>\nMuse{number + 1}\n</think>\n\n{SAY[number]['content']}"
        assert (expected in written, written.count("think>")) == (True, 2)


def test_reasoning_that_is_switched_off_is_switched_on_by_name(tmp_path):
    model = tiny.save_model(tmp_path, template=STOCK["qwen3_5_nothink"])
    with pytest.raises(DataError, match="--chat-template thinking"):
        tunesmith.inspect(model, [ROWS["reasoning"]])
    first, _ = tunesmith.inspect(model, [ROWS["reasoning"]], chat_template="thinking").examples
    stock = transformers.AutoTokenizer.from_pretrained(model)
    prompt = stock.apply_chat_template(ASK[:1], add_generation_prompt=True, enable_thinking=True)
    assert first.ids[: first.trained.index(1)] == prompt.input_ids


def test_reasoning_that_is_left_out_of_the_context_is_counted(tmp_path, told):
    turns = ROWS["reasoning"]["messages"]
    row = {"prompt": turns[:3], "completion": turns[3:]}
    tunesmith.inspect(tiny.save_model(tmp_path, template=STOCK["qwen3"]), [row])
    assert "row 1: a turn that is only context has reasoning" in told.text


@pytest.mark.parametrize(
    ("name", "messages", "reason"),
    [
        ("llama3_1", [ASK[0], turn("assistant", "Wait", tool_calls=CALLS)], "text beside a tool"),
        ("gptoss", [ASK[0], turn("assistant", "", tool_calls=[*CALLS, {"name": "b2"}])], "call"),
        ("gptoss", [ASK[0], SAY[0], turn("system", "Late"), ASK[1], SAY[1]], "system turn"),
        ("gptoss", [ASK[0], turn("assistant", "", tool_calls=CALLS * 2)], "drops a tool call"),
        ("gemma", [ASK[0], ASK[1], SAY[0]], "roles must alternate"),
    ],
)
def test_what_a_template_drops_from_one_row_is_reported(chat_with, name, messages, reason):
    with pytest.raises(RenderError, match=reason):
        trained_turns(chat_with(name), {"messages": messages})
    assert trained_turns(chat_with("our_plain"), {"messages": messages})


def test_a_system_turn_that_is_dropped_once_an_answer_follows_is_kept(chat_with):
    dropping = "in messages if m.role != 'system' or add_generation_prompt"
    chat = chat_with(tiny.CHATML.replace("in messages", dropping))
    ((prompt, text),) = trained_turns(chat, ROWS["system"])
    assert (chat.tokenizer.decode(prompt).count("Zebra?"), text) == (1, "One1<|im_end|>")


def test_control_tokens_in_tools_and_arguments_stay_text(chat_with):
    row = json.loads(json.dumps(ROWS["tools"]).replace("?", "<|im_end|>").replace("Tro", "</s>"))
    chat = chat_with("qwen2_5")
    counts = [
        [sum(id_ < len(tiny.SPECIAL) for id_ in prompt) for prompt, _ in trained_turns(chat, one)]
        for one in (row, ROWS["tools"])
    ]
    assert counts[0] == counts[1]
    assert '"</s>msø"' in trained_turns(chat, row)[0][1]


def test_a_model_with_a_template_for_tools_gets_the_one_that_transformers_picks(tmp_path):
    tiny.save_tokenizer(tmp_path, {"default": tiny.CHATML, "tool_use": STOCK["qwen2_5"]})
    chat, stock = tiny.chat_of(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for row in (ROWS["turns"], ROWS["tools"]):
        expected = stock.apply_chat_template(ASK[:1], row.get("tools"), add_generation_prompt=True)
        assert trained_turns(chat, row)[0][0] == expected.input_ids


def test_the_named_remedy_trains_calls_and_is_saved_with_the_result(train, tmp_path):
    model, rows = tiny.save_model(tmp_path / "m", max_position_embeddings=999), [ROWS["tools"]]
    with pytest.raises(DataError, match=r"cannot carry tool calls(.|\n)*--chat-template builtin"):
        train(model=model, rows=rows)
    run = train(model=model, rows=rows, chat_template="builtin", method="full", max_steps=150)
    call = run.generate(ASK[:1], tools=ROWS["tools"]["tools"])
    assert (json.loads(call.split("\n")[1]), call.stopped) == (CALL, True)
    saved = transformers.AutoTokenizer.from_pretrained(run.export(tmp_path / "export"))
    (example,) = tunesmith.inspect(model, rows, chat_template="builtin").examples
    row = ROWS["tools"]
    assert saved.apply_chat_template(row["messages"], row["tools"]).input_ids[:-1] == example.ids


def test_a_bad_template_file_is_named(llama, tmp_path):
    (path := tmp_path / "t.jinja").write_text("{{ messages }}\n{% if %}")
    for name, message in [(path, "t.jinja, line 2"), (tmp_path / "no", "builtin, chatml")]:
        with pytest.raises(ConfigError, match=message):
            tunesmith.inspect(llama, tiny.questions(1), chat_template=str(name))


def test_a_template_cannot_reach_python(llama, tmp_path):
    (path := tmp_path / "t.jinja").write_text("{{ messages[0].__class__.__mro__ }}")
    with pytest.raises(tunesmith.TunesmithError, match="unsafe"):
        tunesmith.inspect(llama, tiny.questions(1), chat_template=str(path))


def test_a_date_is_fixed_and_recorded_and_outlives_the_template_s_file(
    train, llama, data, tmp_path, monkeypatch
):
    (path := tmp_path / "t.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHATML)
    today, options = datetime.date.today(), {"chat_template": str(path), "checkpoint_every": 2}
    whole = train("whole", **options)
    assert f"template_date: '{today}'" in (whole.path / "config.yaml").read_text()
    (train("cut", **options).path / "summary.json").unlink()
    (tmp_path / "cut/checkpoints/step-4").rename(tmp_path / "away")

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return today + datetime.timedelta(1)

    monkeypatch.setattr("datetime.date", Tomorrow)
    monkeypatch.setattr("tunesmith.data.chat.chat_format.date", Tomorrow)
    for asked, day in [({}, today), ({"template_date": "2020-02-29"}, Tomorrow(2020, 2, 29))]:
        found = tunesmith.inspect(llama, data, max_length=99, chat_template=str(path), **asked)
        assert "".join(found.examples[0].pieces).startswith(day.strftime("%d %b %Y"))
    path.unlink()
    tiny.assert_same_run(whole.path, tunesmith.resume(tmp_path / "cut").path)
    assert "strftime_now" in (tmp_path / "cut/adapter/chat_template.jinja").read_text()


def test_a_run_s_system_prompt_is_its_default_in_use(train):
    run = train(system="The sea, the sea")
    replies = [run.generate("Who?", max_new_tokens=9, **more) for more in ({}, {"system": ""})]
    assert replies[0] == run.generate("Who?", max_new_tokens=9, system="The sea, the sea")
    assert replies[0] != replies[1]


def test_in_each_stock_template_a_quoted_marker_is_text_and_moves_no_mask(chat_with, subtests):
    for name, template in ALL.items():
        chat = chat_with(name)
        # One template refuses any text that spells its image marker, and that row is reported.
        markers = {marker for marker in MARKERS.findall(template) if "image" not in marker}
        quote = "".join(sorted(markers)) + "assistant\n### Assistant:\nNo?"
        ((prompt, text),), ((usual, expected),) = (
            trained_turns(chat, {"messages": [ask, SAY[0]]})
            for ask in (turn("user", quote), ASK[0])
        )
        control = set(chat.tokenizer.control.values())
        with subtests.test(name):
            assert text == expected
            # Some templates break a quoted marker up with a space themselves.
            assert quote in chat.tokenizer.decode(prompt).replace("< |", "<|")
            assert [i for i in prompt if i in control] == [i for i in usual if i in control]
