"""Sampling fields, log-probabilities and prompts of token ids, against stock transformers."""

import openai
import pytest
import torch
from transformers import AutoTokenizer

import tunesmith
from tests import tiny
from tunesmith.server import replies

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

ASKED = [{"role": "user", "content": "Which sea?"}]


@pytest.fixture(scope="module")
def stock(llama):
    return tiny.load_stock(llama), AutoTokenizer.from_pretrained(llama)


@pytest.fixture
def complete(client, llama):
    def create(prompt="The sea", max_tokens=12, **options):
        asked = {"model": llama.name, "prompt": prompt, "max_tokens": max_tokens}
        return client.completions.create(**asked, **options)

    return create


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2, "top_k": 3},
        {"temperature": 2, "min_p": 0.4},
        {"temperature": 2, "top_p": 0.3},
        {"temperature": 1, "repetition_penalty": 0.3},
        {"temperature": 1, "presence_penalty": -2},
        {"temperature": 1, "frequency_penalty": -2},
    ],
)
def test_options_and_seeds_mean_what_they_do_in_generate(complete, llama, options):
    model, usual = tunesmith.load(llama, precision="fp32"), {"raw": True, "max_new_tokens": 40}
    wanted = model.generate(["The sea"] * 2, seed=7, **usual, **options)
    found = complete(max_tokens=40, seed=7, n=2, extra_body=options).choices
    assert [choice.text for choice in found] == wanted
    assert wanted[0] == model.generate("The sea", seed=7, **usual, **options)
    without = complete(max_tokens=40, seed=7, n=2, temperature=options["temperature"]).choices
    assert [choice.text for choice in without] != wanted


def test_a_bias_forces_or_bans_a_token(complete, stock):
    (id_,) = stock[1].encode("z")
    assert complete(logit_bias={id_: 100}).choices[0].text == "z" * 12
    ids = torch.tensor([stock[1].encode("The sea")])
    best, second = stock[0](ids).logits[0, -1].topk(2).indices.tolist()
    (banned,) = complete(max_tokens=1, logit_bias={best: -100}, logprobs=2).choices
    assert banned.text == stock[1].decode([second])
    assert banned.logprobs.tokens == list(banned.logprobs.top_logprobs[0])[1:]


def test_prompts_may_be_token_ids(complete, stock):
    texts = ["The sea", "moon"]
    wanted, ids = [one.text for one in complete(texts).choices], stock[1](texts)["input_ids"]
    assert [one.text for one in complete(ids).choices] == wanted
    alone = complete(ids[0])
    assert (alone.choices[0].text, alone.usage.prompt_tokens) == (wanted[0], len(ids[0]))


@pytest.mark.parametrize(
    "ids", [[5, -1], [[5], [tiny.VOCABULARY]], [2**70], [], [[]], [1.5], [True]]
)
def test_ids_that_the_model_lacks_are_refused(complete, ids):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(ids)
    assert raised.value.param == "prompt"


def test_too_many_ids_are_refused(complete):
    with pytest.raises(openai.BadRequestError, match="has 256 tokens"):
        complete([5] * 256)


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_of_a_completion_are_the_models(complete, stock, stream):
    ids = torch.tensor([stock[1].encode("The sea")])
    written = stock[0].generate(
        ids, max_new_tokens=12, return_dict_in_generate=True, output_logits=True
    )
    wanted = torch.cat(written.logits).log_softmax(-1).topk(3).values
    found = complete(logprobs=3, stream=stream)
    parts = [one.choices[0].logprobs for one in (found if stream else [found])]
    own = [value for part in parts for value in part.token_logprobs]
    others = [list(top.values()) for part in parts for top in part.top_logprobs]
    torch.testing.assert_close(torch.tensor(own), wanted[:, 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.tensor(others), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stream", [False, True])
def test_the_bytes_of_a_chats_tokens_spell_its_reply(cast, stream, monkeypatch):
    monkeypatch.setattr(replies, "_EVENT_SECONDS", 0)
    actor, text = cast("chatml"), "the Tromsø 😀 sea"
    actor.says(text)
    asked = {"model": "", "messages": ASKED, "logprobs": True, "top_logprobs": 2}
    if stream:
        with actor.client.chat.completions.stream(**asked) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = actor.client.chat.completions.create(**asked).choices
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == text
    assert "\\xf0" in [token.token for token in tokens]
    for token in tokens:
        first, second = token.top_logprobs
        assert (first.bytes, first.logprob) == (token.bytes, token.logprob)
        assert second.logprob < -50

    (legacy,) = actor.client.completions.create(model="", prompt="A", logprobs=0).choices
    assert legacy.logprobs.text_offset[-1] == text.index(legacy.logprobs.tokens[-1], -4)


def test_tokens_that_come_quickly_share_an_event(complete, monkeypatch):
    monkeypatch.setattr(replies, "_EVENT_SECONDS", 600)
    texts = [chunk.choices[0].text for chunk in complete(max_tokens=40, stream=True)]
    assert len(texts) <= 2
    assert "".join(texts) == complete(max_tokens=40).choices[0].text
