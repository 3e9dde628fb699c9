"""A run's defaults in its template, against giving them to stock transformers by hand."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.data.chat.test_templates import ALL, FUNCTION, chat_with, folder, stock  # noqa: F401
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import BrokenRowError, Message
from tunesmith.data.prompting import Prompting
from tunesmith.setup.prompting import system_and_tools

QUESTION = [Message("user", "Who?\n\nAnd where?")]
TOOLS = [{"type": "function", "function": FUNCTION}]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def rendered(tokenizer, template, turns, **options):
    usual = {"add_generation_prompt": True, "tokenize": False}
    return tokenizer.apply_chat_template(turns, chat_template=template, **usual | options)


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["system", "and tools"])
def test_every_stock_template_adds_the_defaults_and_gives_them_back(chat_with, stock, tools):  # noqa: F811
    trained, checked, recovered = Prompting(system="Be\n\nbrief.", tools=tools), 0, 0
    whole = trained.completed(QUESTION, None)
    for name in ALL:
        try:
            ids = (chat := chat_with(name)).prompt_ids(whole.messages, whole.tools)
        except BrokenRowError:
            continue
        text = rendered(stock, trained.exported_template(chat), [chat.turn_of(*QUESTION)])
        assert text == chat.tokenizer.decode(ids), name
        system, listed = system_and_tools(chat, ids)
        again = Prompting(system=system, tools=listed).completed(QUESTION, None)
        is_exact = chat.prompt_ids(again.messages, again.tools) == ids
        assert is_exact or (system in ("", trained.system) and (tools or not system)), name
        checked, recovered = checked + 1, recovered + bool(system)
    assert recovered > 0.6 * checked > 0.3 * len(ALL)


def test_a_templates_own_system_prompt_is_not_taken_for_the_rows(chat_with):  # noqa: F811
    for name in ALL:
        chat = chat_with(name)
        assert system_and_tools(chat, chat.prompt_ids(QUESTION)) == ("", [])


@pytest.fixture(scope="module")
def plain(llama):
    return tiny.chat_of(llama).tokenizer, transformers.AutoTokenizer.from_pretrained(llama)


@given(st.text(min_size=1) | st.sampled_from(['"}}{{ 1 }}', "{% raw %}\\n\r\n"]), VALUES)
def test_any_text_stays_text_and_a_chats_own_comes_first(plain, system, value):
    ours, theirs = plain
    template, tools = "\n{{ tools | tojson }}" + tiny.CHATML, [{"value": value}]
    exported = Prompting(system=system, tools=tools).exported_template(
        ChatFormat(ours, (), template)
    )
    bare = [{"role": "user", "content": "Who?"}]
    told, own = ([{"role": "system", "content": text}, *bare] for text in (system, "Mine"))
    assert rendered(theirs, exported, bare) == rendered(theirs, template, told, tools=tools)
    assert rendered(theirs, exported, own, tools=[]) == rendered(theirs, template, own, tools=[])
