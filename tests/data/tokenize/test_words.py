import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from tests import tiny
from tunesmith.data.tokenize.words import Words
from tunesmith.models.sources import find_repository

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
RULES = {
    "digits in threes": r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    "none, so tokens span words": r"\x00",
    "a space ends a word": r"\S+ ?",
}


def by_words(backend):
    calls = []

    def encode_all(texts, continuing):
        calls.extend(texts)
        return [found.ids for found in backend.encode_batch(texts, add_special_tokens=False)]

    return Words(backend, encode_all), calls


def assert_same_ids(backend):
    words, _ = by_words(backend)

    @given(st.lists(texts, min_size=8, max_size=8))
    def check(several):
        for text in several:
            assert words.encode(text, False) == backend.encode(text, add_special_tokens=False).ids

    check()


@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_words_give_the_ids_of_the_whole_under_any_rule(rule, strips):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(tokenizers.Regex(RULES[rule]), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, level])
    trainer = trainers.BpeTrainer(initial_alphabet=level.alphabet(), show_progress=False)
    backend.train_from_iterator(["> </ the e( a.e 你 。 1  a's \xa0 \n\n"], trainer)
    backend.add_special_tokens([tokenizers.AddedToken("</s>", rstrip=strips)])
    assert_same_ids(backend)


@pytest.mark.parametrize("kind", ["bytes", "pieces", "legacy"])
def test_a_tokenizer_s_ids_are_those_of_its_file(tmp_path, kind):
    ours = tiny.chat_of(tiny.save_tokenizer(tmp_path, kind=kind)).tokenizer
    stock = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    @given(st.lists(texts, min_size=8, max_size=8))
    def check(several):
        assert list(map(ours.encode, several)) == [one.ids for one in stock.encode_batch(several)]

    check()


@pytest.mark.real_model
@pytest.mark.parametrize("model", [tiny.SMOL, "gpt2"])
def test_a_real_tokenizer_is_asked_for_each_word_once(model):
    backend = tokenizers.Tokenizer.from_file(str(find_repository(model).folder / "tokenizer.json"))
    assert_same_ids(backend)
    words, calls = by_words(backend)
    calls.clear()
    words.encode("Row, row, row, row your boat", False)
    assert sorted(calls) == [" boat", " row", " your", ",", "Row"]
