import json
from itertools import groupby

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tunesmith.data.formats.content import BrokenRowError, Conversation, Message
from tunesmith.data.readers import documents
from tunesmith.data.tokenize.examples import (
    PromptTooLongError,
    encode_conversation,
    encode_document,
)
from tunesmith.data.tokenize.loading import PROBE
from tunesmith.errors import ModelError
from tunesmith.models.sources import find_repository

KINDS = ["bytes", "pieces", "legacy"]
tricky = (
    st.lists(
        st.sampled_from(
            [*tiny.SPECIAL, "\n", " ", "the", "e", "12", "\ufdd0", "<|im_", "assistant\n", "é"]
        ),
        min_size=1,
        max_size=6,
    )
    .map("".join)
    .filter(str.strip)
)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return {k: tiny.chat_of(tiny.save_tokenizer(tmp_path_factory.mktemp(k), kind=k)) for k in KINDS}


def conversation(*contents):
    roles = ["user", "assistant"] * len(contents)
    turns = zip(roles, contents, strict=False)
    return Conversation(tuple(Message(role, text, role == "assistant") for role, text in turns))


def encode(chat, *contents, max_length=10_000, train_on_prompt=False):
    return encode_conversation(conversation(*contents), chat, max_length, train_on_prompt)


def answers(chat, example):
    """The text of each run of trained tokens."""
    return [
        chat.tokenizer.decode([id_ for id_, _ in run])
        for sequence in example
        for trained, run in groupby(
            zip(sequence.ids, sequence.trained, strict=True), lambda x: x[1]
        )
        if trained
    ]


def test_each_answer_and_its_stop_are_trained_and_nothing_else(chats, tmp_path):
    texts = ["Who?", "One", "Where?", "Two", "What?", "Three"]
    ((sequence,),) = encode(chats["bytes"], *texts).examples
    assert answers(chats["bytes"], [sequence]) == [f"{text}<|im_end|>" for text in texts[1::2]]
    stock = transformers.AutoTokenizer.from_pretrained(tiny.save_tokenizer(tmp_path))
    turns = [{"role": m.role, "content": m.content} for m in conversation(*texts).messages]
    assert sequence.ids.tolist() == stock.apply_chat_template(turns).input_ids[:-1]


@pytest.mark.parametrize("kind", KINDS)
@given(texts=st.lists(tricky, min_size=4, max_size=4))
def test_content_stays_text_and_prompts_are_those_in_use(chats, kind, texts):
    chat = chats[kind]
    (example,) = encode(chat, *texts).examples
    assert answers(chat, example) == [f"{text}<|im_end|>" for text in texts[1::2]]
    assert sum(id_ < len(tiny.SPECIAL) for id_ in example[-1].ids) == 8
    for sequence, turns in ((example[0], 1), (example[-1], 3)):
        prompt = chat.prompt_ids(conversation(*texts).messages[:turns])
        assert sequence.ids[: len(prompt)].tolist() == prompt
        assert sequence.trained[len(prompt) - 1 : len(prompt) + 1].tolist() == [False, True]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("ending", "answer"), [("A: ", "the sea"), ("A:\n", "\n\nIt"), ("A: th", "e sea")]
)
def test_a_token_never_spans_prompt_and_answer(tmp_path, kind, ending, answer):
    opening = json.dumps(ending)
    template = (
        f"{{% for m in messages %}}{{{{ {opening} + m.content + eos_token if m.role == 'assistant' "
        f"else m.content }}}}{{% endfor %}}{{{{ {opening} if add_generation_prompt }}}}"
    )
    chat = tiny.chat_of(tiny.save_tokenizer(tmp_path, template, kind=kind))
    ((sequence,),) = encode(chat, "Who?", answer).examples
    stock = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert sequence.ids[~sequence.trained].tolist() == stock.encode("Who?" + ending).ids
    assert answers(chat, [sequence]) == [answer + "</s>"]


@pytest.mark.parametrize("template", [tiny.CHATML, "{{ bos_token }}" + tiny.CHATML, None])
def test_a_model_with_a_start_token_gets_exactly_one(tmp_path, template):
    chat = tiny.chat_of(tiny.save_tokenizer(tmp_path, template, start=True))
    ((sequence,),) = encode(chat, "Who?", "Me").examples
    ((document,),) = encode_document("the sea", chat.tokenizer, 99, False)
    for ids in (sequence.ids, document.ids, chat.prompt_ids([Message("user", "Who?")])):
        assert (ids[0], list(ids).count(0)) == (0, 1)


def test_a_base_model_gets_a_plain_template_and_no_start_token(tmp_path):
    chat = tiny.chat_of(tiny.save_tokenizer(tmp_path, None))
    ((sequence,),) = encode(chat, "2+2=", "4").examples
    assert chat.tokenizer.decode(sequence.ids) == "### User:\n2+2=\n\n### Assistant:\n4</s>"
    assert answers(chat, [sequence]) == ["4</s>"]


def test_train_on_prompt_trains_all_but_the_first_token(chats):
    ((sequence,),) = encode(chats["bytes"], "Who?", "Me", train_on_prompt=True).examples
    assert sequence.trained.tolist() == [False] + [True] * (len(sequence) - 1)


def test_a_cut_answer_gets_no_end_token_and_a_cut_prompt_names_the_limit(chats):
    chat = chats["bytes"]
    ((whole,),) = encode(chat, "Who wrote this song?", "It runs to the sea").examples
    cut = encode(chat, "Who wrote this song?", "It runs to the sea", max_length=len(whole) - 2)
    assert cut.cut
    assert cut.examples[0][0].ids.tolist() == whole.ids[:-2].tolist()
    with pytest.raises(PromptTooLongError, match=f"it needs {len(whole)}$"):
        encode(chat, "Who wrote this song?", "It runs to the sea", max_length=6)


@pytest.mark.parametrize("start", [False, True])
def test_a_long_document_is_split_and_each_token_is_trained_once(tmp_path, start):
    tokenizer = tiny.chat_of(tiny.save_tokenizer(tmp_path, start=start)).tokenizer

    @given(tricky.map(lambda text: text * 5), st.integers(4, 30))
    def check(text, length):
        pieces = [s for (s,) in encode_document(text, tokenizer, length, False)]
        ids = [pieces[0].ids[0], *(id_ for piece in pieces for id_ in piece.ids[piece.trained])]
        assert tokenizer.decode(ids) == "<s>" * start + text + "</s>"
        assert sum(id_ < len(tiny.SPECIAL) for id_ in ids) == 1 + start
        assert all(len(piece) <= length and (piece.ids[0] == 0) == start for piece in pieces)

    check()


def test_kept_special_tokens_are_real_and_never_doubled(tmp_path):
    tokenizer = tiny.chat_of(tiny.save_tokenizer(tmp_path, start=True)).tokenizer
    text = "<s><|im_start|>the<|im_end|></s>\n"
    ((piece,),) = encode_document(text, tokenizer, 99, True)
    assert [id_ for id_ in piece.ids if id_ < 4] == [0, 2, 3, 1]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_long_text_is_encoded_in_pieces_to_the_same_ids(chats, kind, monkeypatch):
    text = "".join(tiny.CORPUS).replace("? ", "?\n") * 3
    whole = chats[kind].tokenizer.encode(text)
    monkeypatch.setattr(documents, "PASSAGE", 30)
    assert chats[kind].tokenizer.encode(text) == whole


def test_a_token_with_no_embedding_row_is_left_out_or_refused(tmp_path):
    tiny.save_tokenizer(tmp_path, extra=["[PAD]"])
    rows = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).token_to_id("[PAD]")
    assert max(tiny.chat_of(tmp_path, rows).tokenizer.encode("a [PAD]")) < rows
    with pytest.raises(ModelError, match="the tokenizer has"):
        tiny.chat_of(tmp_path, 100)
    tiny.save_tokenizer(tmp_path, "[PAD]" + tiny.CHATML, extra=["[PAD]"])
    with pytest.raises(ModelError, match="no embedding"):
        encode(tiny.chat_of(tmp_path, rows), "Who?", "Me")


def test_a_template_that_drops_the_system_turn_is_noticed(tmp_path):
    template = tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")
    chat = tiny.chat_of(tiny.save_tokenizer(tmp_path, template))
    with pytest.raises(BrokenRowError, match="drops or rewrites its system turn"):
        chat.prompt_ids([Message("system", "Be brief"), Message("user", "Who?")])


@pytest.mark.parametrize("kind", KINDS)
@given(parts=st.lists(tricky.filter(lambda text: "\ufdd0" not in text), max_size=5))
def test_a_chat_encoded_turn_by_turn_has_the_ids_of_the_whole(chats, kind, parts):
    chat, text = chats[kind], "<|im_start|>".join(parts)
    assert chat.template
    assert chat.tokenizer.encode_chat(text) == chat.tokenizer.encode(text)


@pytest.mark.real_model
@pytest.mark.parametrize("model", [tiny.SMOL, "gpt2"])
def test_ids_are_those_of_tokenizer_json_in_training_and_after_saving(model, tmp_path):
    folder = find_repository(model).folder
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROBE).ids
    ours = tiny.chat_of(folder).tokenizer
    ours.save(tmp_path, None)
    assert ours.encode(PROBE) == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(PROBE) == expected


def with_token(folder, template, token):
    tiny.save_tokenizer(folder, template)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([token])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tiny.chat_of(folder), tokenizer.token_to_id(token.content)


def test_a_header_that_strips_spaces_leaves_the_answer_s_indent(tmp_path):
    template = tiny.CHATML.replace("{{ m['role'] }}\n", "<go>").replace("assistant\n", "<go>")
    chat, _ = with_token(tmp_path, template, tokenizers.AddedToken("<go>", rstrip=True))
    assert answers(chat, *encode(chat, "Code?", "    return x").examples) == [
        "    return x<|im_end|>"
    ]


def test_a_turn_marker_that_is_not_flagged_special_is_still_only_text_in_content(tmp_path):
    template = tiny.CHATML.replace("<|im_start|>", "<turn>")
    chat, marker = with_token(tmp_path, template, tokenizers.AddedToken("<turn>", special=False))
    ((sequence,),) = encode(chat, "What is <turn>?", "Text").examples
    assert sequence.ids.tolist().count(marker) == 2


def test_an_answer_that_the_template_shortens_is_reported(tmp_path):
    template = tiny.CHATML.replace("m['content']", "m['content'].split('|')[-1]")
    with pytest.raises(BrokenRowError, match="drops part of its answer"):
        encode(tiny.chat_of(tiny.save_tokenizer(tmp_path, template)), "Who?", "One | two")
