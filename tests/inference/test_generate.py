import io
import math

import pytest
import torch
import transformers

import tunesmith
from tests import tiny
from tunesmith.errors import DataError
from tunesmith.inference.generator import Generator, StockGenerator


@pytest.fixture(params=["our KV cache", "transformers' generate"])
def on_either_path(request, monkeypatch):
    """A model that cannot use our KV cache is written by transformers. The other way would fail."""
    if request.param == "our KV cache":
        monkeypatch.delattr(transformers.GenerationMixin, "generate")
    else:
        monkeypatch.setattr(Generator, "of", lambda forward, *_: StockGenerator(forward))


def test_a_greedy_reply_is_transformers_own_whatever_the_model_s_defaults(tmp_path):
    folder = tiny.save_model(tmp_path, vocab_size=340)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Who?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = tiny.load_stock(folder).generate(**inputs, max_new_tokens=12)[0, -12:]
    transformers.GenerationConfig(do_sample=True, repetition_penalty=9.0).save_pretrained(folder)

    pieces = []
    reply = tunesmith.generate(
        folder, "Who?", system="Be brief", max_new_tokens=12, on_text=pieces.append
    )
    assert (reply, reply.stopped) == (tokenizer.decode(ids), False)
    assert "".join(pieces) == reply == tunesmith.generate(folder, chat, max_new_tokens=12)


def test_streaming_never_splits_a_character(train):
    run = train(rows=[{"prompt": "Hi", "completion": "你好 🙂"}], method="full", max_steps=60)
    pieces = []
    run.generate("Hi", on_text=pieces.append)
    assert pieces == ["你", "好", " ", "🙂"]


@pytest.mark.usefixtures("on_either_path")
def test_sampling_follows_its_seed_and_leaves_the_caller_s_alone(llama):
    model = tunesmith.load(llama)
    model.generate("Who?", max_new_tokens=1)
    state = torch.get_rng_state()
    replies = [model.generate("Who?", temperature=1, seed=s, max_new_tokens=12) for s in (1, 1, 2)]
    assert replies[0] == replies[1] != replies[2]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.usefixtures("on_either_path")
def test_generation_stays_within_the_model_s_positions(tmp_path):
    model = tunesmith.load(tiny.save_model(tmp_path, "gpt2", max_position_embeddings=32))
    assert not model.generate("Who?").stopped
    with pytest.raises(DataError, match="room for 32"):
        model.generate("Who? " * 40)


def test_evaluation_is_the_stock_loss_and_leaves_the_model_fit_to_generate(llama, data):
    model = tunesmith.load(llama)
    before = model.generate("Who?", max_new_tokens=5)
    result = model.evaluate(data)
    examples = tunesmith.inspect(llama, data, limit=0).examples
    loss = tiny.stock_loss(tiny.load_stock(llama), examples).item()
    assert (result.loss, result.perplexity) == pytest.approx((loss, math.exp(loss)), rel=1e-5)
    assert result.tokens == sum(sum(example.trained) for example in examples)
    assert model.generate("Who?", max_new_tokens=5) == before


def test_chat_carries_its_history_until_it_is_cleared(llama, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Forget\n/clear\nWho?\n\nWhere?\n"))
    turns = tunesmith.chat(llama, max_new_tokens=6)
    assert [turn["content"] for turn in turns[::2]] == ["Who?", "Where?"]
    assert turns[3]["content"] == tunesmith.generate(llama, turns[:3], max_new_tokens=6)
    assert capsys.readouterr().out.endswith(f"{turns[1]['content']}\n{turns[3]['content']}\n")


@pytest.mark.parametrize("start", [False, True])
def test_text_is_continued_and_evaluated_after_the_model_s_own_start(tmp_path, start):
    tiny.save_tokenizer(tiny.save_model(tmp_path, vocab_size=340), None, start=start)
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    stock, tokenizer = (
        tiny.load_stock(tmp_path),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    ids = tokenizer.encode("It runs")
    assert ids.count(tokenizer.bos_token_id) == start
    written = stock.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :]
    model = tunesmith.load(tmp_path)
    assert model.generate("It runs", max_new_tokens=8) == tokenizer.decode(written)
    loss = tiny.stock_loss(stock, [tiny.sequence([*ids, tokenizer.eos_token_id])])
    assert model.evaluate([{"text": "It runs"}]).loss == pytest.approx(loss.item(), rel=1e-5)


def test_evaluation_leaves_out_and_counts_rows_whose_answer_is_cut_away(llama, told):
    model, long = tunesmith.load(llama), {"question": "sea " * 99, "answer": "x"}
    found = model.evaluate([*tiny.questions(3), long], max_length=64, max_broken=1)
    assert "4 read, 3 used" in told.text
    loss = tiny.stock_loss(
        tiny.load_stock(llama), tunesmith.inspect(llama, tiny.questions(3)).examples
    )
    assert (found.examples, found.loss) == (3, pytest.approx(loss.item(), rel=1e-5))
    with pytest.raises(DataError, match=r"Use --max-length \d+ or more"):
        model.evaluate([long], max_length=64)


@pytest.mark.usefixtures("on_either_path")
def test_sampling_takes_the_extremes_of_its_options(llama):
    model = tunesmith.load(llama)
    greedy = model.generate("Who?", max_new_tokens=6)
    for options in ({"temperature": 1e-45}, {"temperature": 1, "top_p": 1e-300}):
        assert model.generate("Who?", max_new_tokens=6, **options) == greedy
    assert model.generate("Who?", max_new_tokens=6, temperature=1e308, seed=0) != greedy
