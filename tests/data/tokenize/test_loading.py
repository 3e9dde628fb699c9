import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers

import tunesmith
from tests import tiny
from tunesmith.data.tokenize.loading import PROBE
from tunesmith.errors import ModelError
from tunesmith.models.targets import find_target

AS_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}
KINDS = {"llama": AS_LLAMA, "bpe": {"model_type": "bpe"}, "unigram": {"byte_fallback": True}}
CONFIG = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
TEXTS = [PROBE, *tiny.CORPUS[:3]]


def save_model(folder, kind="llama", config=CONFIG):
    """Returns SentencePiece's own tokenizer for it."""
    tiny.random_model("llama", bos_token_id=1, eos_token_id=2).save_pretrained(folder)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny.CORPUS),
            model_writer=file,
            vocab_size=400,
            hard_vocab_limit=False,
            minloglevel=2,
            num_threads=1,
            **KINDS[kind],
        )
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize("config", [CONFIG, None])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sentencepiece_file_gives_its_own_ids_here_and_once_saved(tmp_path, kind, config, told):
    if (kind, config) != ("llama", CONFIG):
        tiny.require("transformers", "5.27", "converts only Llama's files exactly")
    expected = save_model(tmp_path / "model", kind, config).encode(TEXTS)
    ours = tiny.chat_of(tmp_path / "model").tokenizer
    assert list(map(ours.encode, TEXTS)) == expected
    assert (ours.start_ids, ours.end_id) == ([1] if config else [], 2)
    ours.save(tmp_path, None)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert saved(TEXTS).input_ids == [ours.start_ids + ids for ids in expected]
    assert "SentencePiece" not in told.text


def test_a_sentencepiece_file_that_transformers_splits_otherwise_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "suffix", {"treat_whitespace_as_suffix": True})
    save_model(tmp_path, "suffix")
    with pytest.raises(ModelError, match=r"(?s)differently from SentencePiece.*save_pretrained"):
        tiny.chat_of(tmp_path)
    (stock := transformers.AutoTokenizer.from_pretrained(tmp_path)).save_pretrained(tmp_path)
    expected = stock.encode(PROBE, add_special_tokens=False)
    assert tiny.chat_of(tmp_path).tokenizer.encode(PROBE) == expected


def test_a_sentencepiece_model_trains_resumes_and_exports(train, tmp_path):
    expected = save_model(model := tmp_path / "model").encode(PROBE, add_bos=True)
    assert transformers.AutoTokenizer.from_pretrained(model).encode(PROBE) == expected
    whole = train("whole", model, checkpoint_every=2)
    (train("cut", model, checkpoint_every=2).path / "summary.json").unlink()
    shutil.rmtree(tmp_path / "cut/checkpoints/step-4")
    tiny.assert_same_run(whole.path, tunesmith.resume(tmp_path / "cut").path)
    whole.export(tmp_path / "export")
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "export/tokenizer.json"))
    assert exported.encode(PROBE).ids == expected

    # An adapter's own tokenizer comes before its base's, in this format too.
    (whole.path / "adapter/tokenizer.json").unlink()
    shutil.copy(model / "tokenizer.model", whole.path / "adapter")
    assert find_target(str(whole.path / "adapter")).tokenizer.folder.name == "adapter"


def test_a_new_model_takes_a_sentencepiece_file_as_its_tokenizer(tmp_path):
    tiny.require("transformers", "5.27", "converts only Llama's files exactly")
    expected = save_model(tmp_path / "model", config=None).encode(PROBE)
    (tmp_path / "alone").mkdir()
    file = shutil.copy(tmp_path / "model/tokenizer.model", tmp_path / "alone")
    options = {"tokenizer": str(file), "max_steps": 1, "batch_size": 1, "samples": 0}
    rows = [{"text": PROBE}]
    run = tunesmith.train(
        tmp_path / "model", rows, output=tmp_path / "run", from_scratch=True, **options
    )
    assert tiny.chat_of(run.path / "model").tokenizer.encode(PROBE) == expected


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_sentencepiece_file_is_named(tmp_path, content):
    save_model(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(ModelError, match=r"tokenizer\.model is damaged"):
        tiny.chat_of(tmp_path)


def test_gpt2_s_vocabulary_and_merges_are_enough(train, tmp_path):
    tiny.random_model("gpt2").save_pretrained(model := tmp_path / "model")
    original = tokenizers.ByteLevelBPETokenizer()
    original.train_from_iterator(tiny.CORPUS, 340, 1, False, ["<s>", "<|endoftext|>"])
    original.save_model(str(model))
    assert tiny.chat_of(model).tokenizer.encode(PROBE) == original.encode(PROBE).ids
    train(model=model, max_steps=1).export(tmp_path / "export")
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "export/tokenizer.json"))
    assert exported.encode(PROBE).ids == original.encode(PROBE).ids
