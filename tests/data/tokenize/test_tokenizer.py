import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from tests import tiny

BITS = [
    *"ae1.,:[='()>\n\t\xa0\u0301\x1c你。🙂",
    " ",
    " ",
    " ",
    "  ",
    "'s",
    "the",
    "</",
    "</s>",
    "\r\n",
]
texts = st.lists(st.sampled_from(BITS), max_size=14).map("".join)


@pytest.mark.parametrize("kind", ["bytes", "pieces", "legacy"])
def test_a_tokenizer_s_ids_are_those_of_its_file(tmp_path, kind):
    ours = tiny.chat_of(tiny.save_tokenizer(tmp_path, kind=kind)).tokenizer
    stock = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    @given(st.lists(texts, min_size=8, max_size=8))
    def check(several):
        assert list(map(ours.encode, several)) == [one.ids for one in stock.encode_batch(several)]

    check()


def streamed(tokenizer, ids):
    detokenizer = tokenizer.detokenizer()
    return [*map(detokenizer.step, ids), detokenizer.flush()]


@pytest.fixture(scope="module")
def llama_like(tmp_path_factory):
    """It falls back on bytes, and strips the first space of what it decodes."""
    file = tiny.save_tokenizer(tmp_path_factory.mktemp("pieces"), kind="pieces") / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(file))
    backend.decoder = decoders.Sequence([backend.decoder, decoders.Strip(" ", left=1)])
    backend.save(str(file))
    return tiny.chat_of(file.parent).tokenizer


def test_any_byte_level_ids_stream_to_the_text_that_they_decode_to(tmp_path):
    ours = tiny.chat_of(tiny.save_tokenizer(tmp_path)).tokenizer
    stock = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    @given(st.lists(st.integers(0, tiny.VOCABULARY), max_size=30))
    def check(ids):
        assert "".join(streamed(ours, ids)) == stock.decode(ids, skip_special_tokens=False)

    check()


def test_a_reply_keeps_its_leading_space_and_comes_in_whole_characters(llama_like):
    ids = llama_like.encode(" the 你🙂", continuing=True)
    assert list(filter(None, streamed(llama_like, ids))) == [" the", " ", "你", "🙂"]


def test_a_stray_byte_loses_neither_the_text_before_it_nor_that_after(llama_like):
    whole, word = (llama_like.encode(text, continuing=True) for text in ("你", " the"))
    ids = [*whole, whole[0], *word, *whole, *whole[:1]]
    assert "".join(streamed(llama_like, ids)) == "你\ufffd the你\ufffd"
    assert len(llama_like.pieces(ids)) == len(ids)
