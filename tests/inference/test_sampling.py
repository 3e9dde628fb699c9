"""The options of sampling, against transformers' own processors."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tunesmith.backends import HOST
from tunesmith.config import ReplyOptions
from tunesmith.inference.request import Request
from tunesmith.inference.sampling import advance
from tunesmith.inference.ticket import Ticket

VOCABULARY, PROMPT = 600, [3, 4, 4, 5]
SILENT = SimpleNamespace(detokenizer=lambda: SimpleNamespace(step=lambda _: "", flush=str))


def ticket(options, **more):
    return Ticket(Request(PROMPT, [], ReplyOptions.parse(options), **more), SILENT)


def logits_of(seed, spread=3.0):
    return torch.randn(1, VOCABULARY, generator=torch.Generator().manual_seed(seed)) * spread


@given(
    seed=st.integers(0, 99),
    temperature=st.sampled_from([0.5, 1.0, 4.0]),
    top_k=st.sampled_from([0, 1, 5, 255, 256, 400, 5000]),
    top_p=st.sampled_from([1.0, 0.95, 0.3]),
    min_p=st.sampled_from([0.0, 0.01, 0.5]),
    is_host=st.booleans(),
)
def test_evenly_spread_draws_have_the_probabilities_of_transformers(
    seed, temperature, top_k, top_p, min_p, is_host
):
    logits, count = logits_of(seed), 400
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    tickets = [ticket(options) for _ in range(count)]
    for number, one in enumerate(tickets):
        one.random = SimpleNamespace(random=lambda number=number: number / count)
    with patch.object(HOST, "is_host", is_host):  # the CPU sorts with NumPy
        drawn = torch.tensor([token.id for token in advance(tickets, logits.repeat(count, 1))])
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or VOCABULARY),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        logits = warper(None, logits)
    expected = logits[0].softmax(0)
    assert expected[drawn].all()
    assert (drawn.bincount(minlength=VOCABULARY) - expected * count).abs().max() <= 1.01


@given(seed=st.integers(0, 99), penalty=st.sampled_from([0.7, 1.3, 5.0]))
def test_the_repetition_penalty_is_that_of_transformers(seed, penalty):
    logits, one = logits_of(seed), ticket({"repetition_penalty": penalty})
    logits[0, 4] = logits.max() - 0.1
    stock = transformers.RepetitionPenaltyLogitsProcessor(penalty)
    for _ in range(8):
        expected = stock(torch.tensor([PROMPT + one.ids]), logits.clone()).argmax()
        assert advance([one], logits.clone())[0].id == expected


def test_openai_s_penalties_and_biases_act_on_the_reply_alone():
    logits = torch.full((1, VOCABULARY), -9.0)
    logits[0, [4, 7, 8]] = torch.tensor([3.0, 1.2, -5.0])
    one = ticket({"presence_penalty": 1.0, "frequency_penalty": 0.5}, logit_bias={8: 5.1})
    # Token 4 goes 3, 1.5, 1, 0.5, 0; token 7 goes 1.2, -0.3; and token 8 has 0.1.
    assert [advance([one], logits.clone())[0].id for _ in range(6)] == [4, 4, 7, 4, 4, 8]


def test_log_probabilities_are_the_model_s_own_for_those_who_ask():
    logits = torch.cat([logits_of(n) for n in range(3)])
    expected, options = logits.log_softmax(-1), {"temperature": 2.0, "repetition_penalty": 2.0}
    tickets = [ticket(options, logprobs=n, logit_bias={9: 99.0}) for n in (3, None, 0)]
    three, silent, bare = advance(tickets, logits)
    assert (silent.logprob, silent.alternatives, bare.alternatives) == (None, (), ())
    assert [three.logprob, bare.logprob] == pytest.approx(expected[[0, 2], 9].tolist())
    top = expected[0].topk(3)
    assert three.alternatives == tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True))


def test_a_draw_is_the_same_beside_rows_with_any_other_options():
    kinds = [{}, {"top_p": 0.5}, {"top_k": 400}, {"min_p": 0.1}, {"temperature": 0}]

    def tickets():
        return [ticket({"temperature": 1, "seed": n} | kinds[n % 5]) for n in range(40)]

    together = [token.id for token in advance(tickets(), logits_of(0, 1.0).repeat(40, 1))]
    assert together == [advance([one], logits_of(0, 1.0))[0].id for one in tickets()]
    assert len(set(together)) > 9
