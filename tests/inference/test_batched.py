from collections import Counter

import numpy as np
import pytest
import torch

from tests import tiny
from tunesmith.backends import HOST
from tunesmith.config import DeviceOptions, ReplyOptions
from tunesmith.data.formats.content import Conversation, Message
from tunesmith.inference.batched import write_all
from tunesmith.inference.engine import LoadedModel
from tunesmith.inference.request import Request
from tunesmith.inference.ticket import Ticket
from tunesmith.models.targets import find_target
from tunesmith.setup.preprocessing import chat_format

STOPS = list(range(4, 30))  # many, so that the rows end at different steps


def engine_of(folder, device="cpu"):
    options = DeviceOptions.parse({"device": device, "precision": "fp32"})
    return LoadedModel(find_target(str(folder)), options), tiny.chat_of(folder).tokenizer


def requests(common=9, **options):
    start, *rest = np.random.default_rng(0).integers(30, 300, (9, 20)).tolist()
    prompts = [start[:common] + own[: 1 + 2 * n] for n, own in enumerate(rest)]
    prompts += [prompts[3], prompts[5][:-2], start[:common] or [77]]
    return [
        Request(ids, STOPS, ReplyOptions.parse({"max_new_tokens": 20 - n, "seed": n, **options}))
        for n, ids in enumerate(prompts)
    ]


def assert_as_stock(folder, asked, device="cpu"):
    engine, tokenizer = engine_of(folder, device)
    model = tiny.load_stock(folder)
    replies = write_all(engine, tokenizer, asked)
    for request, reply in zip(asked, replies, strict=True):
        ids = model.generate(
            torch.tensor([request.ids]),
            max_new_tokens=request.options.max_new_tokens,
            eos_token_id=STOPS,
            do_sample=False,
        )[0].tolist()
        stopped = ids[-1] in STOPS
        assert reply == tokenizer.decode(ids[len(request.ids) : len(ids) - stopped])
        assert reply.stopped == stopped
    return replies


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "lfm2"])
def test_each_reply_is_what_stock_transformers_writes_alone(tmp_path, family):
    changes = tiny.HYBRID if family == "lfm2" else {}
    if "output_router_logits" in tiny.FAMILIES.get(family, {}):
        changes = {"output_router_logits": False}
    assert_as_stock(tiny.save_model(tmp_path, family, **changes), requests())


def test_prompts_with_nothing_in_common_and_more_than_one_wave(llama, monkeypatch):
    monkeypatch.setattr(HOST, "most_rows", 4)
    monkeypatch.setattr(HOST, "pack_tokens", (20, 20))
    replies = assert_as_stock(llama, requests(common=0))
    assert {reply.stopped for reply in replies} == {True, False}


def test_on_an_accelerator(llama, accelerator):
    assert_as_stock(llama, requests(), accelerator)


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(llama):
    engine, tokenizer = engine_of(llama)
    asked = requests(temperature=1.0)
    together = write_all(engine, tokenizer, asked)
    assert together == [write_all(engine, tokenizer, [request])[0] for request in asked]
    assert together[3] != together[8]  # the same prompt


@pytest.mark.parametrize("top_p", [1.0, 0.4])
def test_samples_follow_the_stock_models_probabilities(llama, top_p):
    engine, tokenizer = engine_of(llama)
    ids, count = [40, 41, 42], 1500
    options = {"max_new_tokens": 1, "temperature": 0.5, "top_p": top_p}
    asked = [Request(ids, [1], ReplyOptions.parse(options | {"seed": n})) for n in range(count)]
    found = Counter(write_all(engine, tokenizer, asked))

    with torch.no_grad():
        logits = tiny.load_stock(llama)(torch.tensor([ids])).logits[0, -1]
    chances, order = (logits / 0.5).softmax(-1).sort(descending=True)
    chances = chances[: int((chances.cumsum(0) < top_p).sum()) + 1]
    expected = Counter()
    for id_, chance in zip(order.tolist(), (chances / chances.sum()).tolist(), strict=False):
        expected[tokenizer.decode([*ids, id_])[len(tokenizer.decode(ids)) :]] += chance
    assert set(found) <= {*expected, ""}
    for text, chance in expected.most_common(3):
        assert found[text] / count == pytest.approx(chance, abs=0.04)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-45}, {"temperature": 1e-6}, {"temperature": 1, "top_p": 1e-300}],
)
def test_sampling_at_its_narrowest_is_greedy(llama, options):
    engine, tokenizer = engine_of(llama)
    greedy = write_all(engine, tokenizer, requests())
    assert write_all(engine, tokenizer, requests(**options)) == greedy


@pytest.mark.parametrize(("opening", "reply"), [("A:", "sea"), ("A: ", " sea")])
def test_a_space_that_belongs_to_the_template_is_no_part_of_the_reply(llama, opening, reply):
    template = (
        "{% for m in messages %}{{ m.role[0] | upper }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )
    chat = chat_format(find_target(str(llama)), template)
    asked = Conversation((Message("user", "Where?"),))
    stream = Ticket(Request.of(chat, asked, ReplyOptions.parse({}), None), chat.tokenizer)
    for id_ in chat.tokenizer.encode(" sea"):
        stream.add(id_)
    assert stream.reply == reply
