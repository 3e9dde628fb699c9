from copy import deepcopy
from pathlib import Path

import pytest
import transformers
import trl

from tests import tiny
from tunesmith.data.chat import rendering, templates
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.formats.content import Call, Conversation, Message
from tunesmith.data.tokenize import examples
from tunesmith.data.tokenize.examples import encode_conversation

STOCK = Path(trl.__file__).parent / "chat_templates"
TOOL = {"name": "find", "description": "Finds", "parameters": {"type": "object", "properties": {}}}
NUMBERED = tiny.CHATML.replace("{{ m['role'] }}\n", "{{ m['role'] }}\n{{ loop.index }}. ")
NUMBERED = NUMBERED.replace("assistant\n", "assistant\n{{ messages | length + 1 }}. ")
ANY_LENGTH = 10**7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def chat_with(folder):
    def chat(name):
        file = STOCK / f"{name[:40]}.jinja"
        source = file.read_text("utf-8") if file.exists() else name
        return ChatFormat(tiny.chat_of(folder).tokenizer, [], source)

    return chat


def long_chat(length, rounds=(0,), reasoning=False):
    """Successive questions take each number of tool calls in `rounds`, in turn."""
    messages, number = [Message("system", "Be brief")], 0
    while len(messages) < length:
        messages.append(Message("user", f"Who is {number}?"))
        thought = f"Muse {number}" if reasoning else None
        for step in range(rounds[number % len(rounds)]):
            call = Call("find", {"town": f"Town {number} {step}"})
            messages.append(Message("assistant", "", True, thought, (call,)))
            messages.append(Message("tool", f"Sleet {step}", replies_to=call))
        messages.append(Message("assistant", f"It is {number}", True, thought))
        number += 1
    return Conversation(tuple(messages), ({"type": "function", "function": TOOL},) * any(rounds))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "llama3_1", "glm4moe"])
@pytest.mark.parametrize("rounds", [(0,), (1, 0, 15, 2)])
def test_a_window_gives_the_turns_that_the_whole_history_gives(chat_with, name, rounds):
    chat = chat_with(name)
    history = chat.history(long_chat(60, rounds, reasoning=True))
    windowed, whole = (
        list(map(deepcopy, examples.chat_branches(chat, history, ANY_LENGTH, slide)))
        for slide in (True, False)
    )
    assert windowed == whole


@pytest.mark.parametrize("template", [tiny.CHATML, NUMBERED])
def test_a_long_chat_has_the_ids_that_transformers_gives(chat_with, folder, template):
    chat, conversation = chat_with(template), long_chat(80)
    ((sequence,),) = encode_conversation(conversation, chat, ANY_LENGTH, False).examples
    turns = [{"role": m.role, "content": m.content} for m in conversation.messages]
    stock = transformers.AutoTokenizer.from_pretrained(folder)
    expected = stock.apply_chat_template(turns, chat_template=template).input_ids
    assert sequence.ids.tolist() == expected[:-1]
    trained = "".join(f"It is {number}<|im_end|>" for number in range(40))
    assert stock.decode(sequence.ids[sequence.trained]) == trained


@pytest.mark.parametrize(("name", "is_one_question"), [("qwen3", False), ("qwen2_5", True)])
def test_the_messages_rendered_grow_in_step_with_the_chat(
    chat_with, monkeypatch, name, is_one_question
):
    chat, render, sizes, totals = chat_with(name), rendering.render, [], []
    monkeypatch.setattr(rendering, "render", lambda *a: sizes.append(len(a[3])) or render(*a))
    for length in (100, 400):
        conversation = long_chat(length, [length // 2 * is_one_question], reasoning=True)
        sizes.clear()
        encode_conversation(conversation, chat, ANY_LENGTH, False)
        totals.append(sum(sizes))
    assert totals[1] < 5 * totals[0]  # quadratic growth would be 16 times


def test_a_template_that_drops_old_messages_is_noticed(chat_with):
    chat = chat_with(tiny.CHATML.replace("in messages", "in messages[-40:]"))
    with pytest.raises(RenderError, match="drops or rewrites its system turn"):
        encode_conversation(long_chat(60), chat, ANY_LENGTH, False)


@pytest.mark.parametrize("template", [NUMBERED, "qwen3"])
def test_what_cannot_be_linear_has_a_limit_and_remedies_that_work(chat_with, monkeypatch, template):
    monkeypatch.setattr(examples, "MAX_MESSAGES_WITHOUT_WINDOW", 40)
    monkeypatch.setattr(examples, "MAX_BRANCH_TOKENS", 9000)
    chat, conversation = chat_with(template), long_chat(80)
    with pytest.raises(RenderError, match=r"limited to 40|over 9,000") as refusal:
        encode_conversation(conversation, chat, ANY_LENGTH, False)
    assert "lower --max-length, or use --chat-template builtin" in refusal.value.remedy
    assert encode_conversation(conversation, chat, 200, False).cut
    assert not encode_conversation(long_chat(30), chat, ANY_LENGTH, False).cut
    builtin = ChatFormat(chat.tokenizer, [], templates.CHATML)
    assert not encode_conversation(conversation, builtin, ANY_LENGTH, False).cut


def test_with_the_prompt_trained_no_history_is_trained_twice(chat_with):
    chat = chat_with("qwen3")
    (example,) = encode_conversation(long_chat(40), chat, ANY_LENGTH, True).examples
    prefixes = [s.ids[: end + 1].tobytes() for s in example for end in s.trained.nonzero()[0]]
    every = {s.ids[: end + 1].tobytes() for s in example for end in range(1, len(s))}
    assert sorted(prefixes) == sorted(every)
