"""Continuous batching, the cache of prefixes, and recorded steps."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tunesmith
from tests import families, tiny
from tunesmith.backends import HOST
from tunesmith.config import DeviceOptions, ReplyOptions
from tunesmith.inference.decoding import Decoder
from tunesmith.inference.generator import Generator, Room, StockGenerator
from tunesmith.inference.request import Request
from tunesmith.inference.ticket import Ticket
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.layers import Linear, TrainedRows
from tunesmith.ops.quantized import Nf4
from tunesmith.setup.saved_model import SavedModel

IDS = np.random.default_rng(0).integers(30, 300, 60).tolist()


class Bench:
    """A model whose Generators have the room that a test gives them."""

    def __init__(self, target, precision="fp32"):
        self.saved = SavedModel(target, DeviceOptions.parse({"precision": precision}))

    @contextmanager
    def generator(self, tokens=999, rows=8, longest=80, records=True):
        with self.saved.loaded.for_evaluation(longest, 200) as (forward, packer):
            room = Room(tokens, rows, longest, is_resident=records)
            with closing(Generator.of(forward, packer, room)) as generator:
                yield generator

    def ticket(self, ids, new=8, **options):
        options = ReplyOptions.parse({"max_new_tokens": new, **options})
        return Ticket(Request(ids, [], options, logprobs=0), self.saved.chat.tokenizer)


def written(generator, *tickets, apart=0):
    """Add the tickets, so many steps apart, and return all the tokens."""
    tokens = []
    for ticket in tickets:
        generator.add(ticket)
        tokens += [token for _ in range(apart) for token in generator.step()]
    while generator:
        tokens += generator.step()
    return tokens


@torch.no_grad()
def assert_greedy(stock, tickets):
    for ticket in tickets:
        prompt = ticket.request.ids
        logits = stock(input_ids=torch.tensor([prompt + ticket.ids]), use_cache=False).logits[0]
        assert len(ticket.ids) == ticket.request.options.max_new_tokens
        assert ticket.ids == logits[len(prompt) - 1 : -1].argmax(-1).tolist()


def require_our_matmul(precision="fp32"):
    if not HOST.is_native(precision) or HOST.contenders(precision) != ["native"]:
        pytest.skip(f"{precision} is not on our matmul here")


@pytest.fixture(scope="module")
def bench(llama):
    return Bench(llama)


@pytest.fixture(scope="module")
def stock(llama):
    return tiny.load_stock(llama)


@pytest.fixture
def passes(monkeypatch):
    """The tokens that each prefill has computed, and the rows of each decoding step in Python."""
    noted, prefill, decode = ([], []), PackedForward.prefill, PackedForward.decode

    def prefilling(forward, prompts, cache):
        noted[0].append(sum(len(prompt.ids) - prompt.known for prompt in prompts))
        return prefill(forward, prompts, cache)

    def decoding(forward, ids, *rest):
        noted[1].append(len(ids))
        return decode(forward, ids, *rest)

    monkeypatch.setattr(PackedForward, "prefill", prefilling)
    monkeypatch.setattr(PackedForward, "decode", decoding)
    return noted


@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_family_writes_stock_replies_as_rows_come_and_go(name, tmp_path, told):
    tiny.require("transformers", "5.27", "lacks some of these families")
    bench = Bench(families.save(name, tmp_path))
    prompts = [IDS[:40], [*IDS[:35], 9], IDS[:40], IDS[50:], IDS[:1], IDS[:20]]
    tickets = [bench.ticket(ids, 14 - n) for n, ids in enumerate(prompts)]
    with bench.generator(rows=4) as generator:
        written(generator, *tickets[:2])
        written(generator, *tickets[2:], apart=2)
    assert_greedy(families.load(name, tmp_path), tickets)
    assert "recorded" not in told.text


@settings(max_examples=15)
@given(
    asked=st.lists(st.tuples(*[st.integers(1, 12)] * 3), min_size=1, max_size=8),
    tokens=st.integers(36, 90),
    rows=st.integers(1, 6),
    apart=st.integers(0, 3),
)
def test_replies_are_stock_ones_however_little_room_there_is(
    bench, stock, asked, tokens, rows, apart
):
    tickets = [bench.ticket(IDS[:a] + IDS[-b:], new) for a, b, new in asked]
    with bench.generator(tokens, rows, 36) as generator:
        written(generator, *tickets, apart=apart)
    assert_greedy(stock, tickets)


def test_a_reply_that_loses_its_room_goes_on_with_the_same_draws(bench, passes, monkeypatch):
    monkeypatch.setattr("tunesmith.inference.generator._HEADROOM", 1)

    def replies(tokens):
        tickets = [bench.ticket(IDS[n : n + 5], 30, temperature=1, seed=n) for n in range(4)]
        with bench.generator(tokens) as generator:
            passes[0].clear()
            written(generator, *tickets)
        return [ticket.ids for ticket in tickets]

    assert replies(999) == replies(50)
    assert len(passes[0]) > 2


def test_each_turn_of_a_chat_computes_only_its_new_tokens(llama, passes):
    model, turns = tunesmith.load(llama, precision="fp32"), []
    tokenizer = tiny.chat_of(llama).tokenizer
    model.generate("Hi", max_new_tokens=1)
    for number in range(10):
        turns.append({"role": "user", "content": f"{number} and the sea"})
        model.generate(turns, max_new_tokens=1)
        turns.append({"role": "assistant", "content": "moon"})
    new = "moon<|im_end|>\n<|im_start|>user\n9 and the sea<|im_end|>\n<|im_start|>assistant\n"
    assert passes[0][-1] in (len(tokenizer.encode(new)), len(tokenizer.encode(new)) - 1)


def test_a_reply_s_own_tokens_are_kept_for_the_next_turn(bench, stock):
    with bench.generator() as generator:
        written(generator, first := bench.ticket(IDS[:20]))
        written(generator, second := bench.ticket([*IDS[:20], *first.ids, 5, 6]))
    assert (first.cached_tokens, second.cached_tokens) == (0, 27)
    assert_greedy(stock, [first, second])


def test_a_cancelled_reply_leaves_its_room_to_the_next(bench, stock):
    running, queued, last = (bench.ticket(IDS[n : n + 20], 30) for n in range(3))
    with bench.generator(tokens=50, rows=1) as generator:
        for ticket in (running, queued):
            generator.add(ticket)
            generator.step()
        generator.cancel([running])
        queued.is_cancelled = True
        written(generator, last)
    assert (len(running.ids), queued.ids) == (2, [])
    assert_greedy(stock, [last])


def test_a_failed_prefill_fails_only_its_replies_and_leaves_no_prefix(bench, stock, monkeypatch):
    running, failing, again = (bench.ticket(ids) for ids in (IDS[:9], IDS[:30], IDS[:30]))
    with bench.generator() as generator:
        generator.add(running)
        generator.step()
        generator.add(failing)
        with monkeypatch.context() as patch, pytest.raises(RuntimeError):  # noqa: PT012
            patch.setattr(PackedForward, "prefill", lambda *_: torch.empty(2**60))
            generator.step()
        written(generator, again)
    assert [ticket.has_failed for ticket in (running, failing, again)] == [False, True, False]
    assert_greedy(stock, [running, again])


def test_a_reply_fails_on_either_path_if_its_adapter_cannot_be_put_on(bench):
    with bench.generator() as paged:
        for generator in (paged, StockGenerator(paged.forward)):
            generator.add(ticket := bench.ticket(IDS[:9]), lambda: torch.empty(2**60))
            with pytest.raises(RuntimeError):
                generator.step()
            assert (ticket.has_failed, bool(generator)) == (True, False)


@pytest.mark.usefixtures("cpu_kernels")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int16"])
def test_a_replayed_step_gives_the_same_bits_alone_and_in_company(train, precision, passes):
    require_our_matmul(precision)
    bench = Bench(train(learning_rate=0.05).path, precision)

    def logprobs(company, records):
        tickets = [bench.ticket(IDS[n : n + 9 + n], 40 - n) for n in range(1 + company)]
        with bench.generator(records=records) as generator:
            passes[1].clear()
            tokens = written(generator, *tickets, apart=1)
        return [token.logprob for token in tokens if token.ticket is tickets[0]]

    assert logprobs(0, False) == logprobs(6, True) == logprobs(0, True)
    assert len(passes[1]) == 4  # of 39 steps: two at first, the recording, and its check


@pytest.mark.parametrize("fault", ["wrong", "raising"])
def test_a_broken_recording_gives_way_to_plain_steps(tmp_path, fault, monkeypatch, told):
    tiny.require("transformers", "5.27", "gives LFM2's mixers none of the pack's arguments")
    folder = tiny.save_model(tmp_path, "lfm2", **tiny.HYBRID)

    def record(step):
        return (lambda: step().roll(1, 1)) if fault == "wrong" else torch.empty(2**60)

    monkeypatch.setattr(HOST, "recorder", lambda: record)
    bench = Bench(folder)
    with bench.generator() as generator:
        written(generator, ticket := bench.ticket(IDS[:9], 12))
    assert_greedy(tiny.load_stock(folder), [ticket])
    assert told.text.count("without recorded steps") == 1


def test_the_kept_generator_yields_to_other_work_and_to_longer_prompts(llama, data, monkeypatch):
    monkeypatch.setattr("tunesmith.inference.engine._CHAT_TOKENS", 8)
    made, start = [], Decoder.__init__
    monkeypatch.setattr(Decoder, "__init__", lambda *given: made.append(start(*given)))
    model = tunesmith.load(llama)
    short = [model.generate("Who?", max_new_tokens=6) for _ in range(2)]
    assert len(made) == 1
    long = model.generate("Who? " * 30, max_new_tokens=6)
    model.evaluate(data, samples=0)
    assert [model.generate("Who?", max_new_tokens=6)] * 2 == short
    assert long == tunesmith.generate(llama, "Who? " * 30, max_new_tokens=6)


def test_threads_may_share_a_model_and_an_interrupted_call_leaves_it_sound(llama):
    model, questions = tunesmith.load(llama), [f"Who is {n}?" for n in range(8)]
    expected = [model.generate(question, max_new_tokens=9) for question in questions]

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.generate("Where?", on_text=interrupt)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda q: model.generate(q, max_new_tokens=9), questions)) == expected


@pytest.mark.usefixtures("cpu_kernels")
def test_quantised_weights_are_dequantised_once_where_there_is_room(train, monkeypatch):
    require_our_matmul()
    run, calls, dense = train(quantize="nf4", learning_rate=0.05), [], Nf4.dense
    bench = Bench(run.path)
    with bench.generator() as generator:  # which keeps nothing
        written(generator, expected := bench.ticket(IDS[:9], 12))
    monkeypatch.setattr(Nf4, "dense", lambda weight: calls.append(id(weight)) or dense(weight))
    with bench.saved.loaded.for_generation(9, 12, 1) as generator:
        written(generator, ticket := bench.ticket(IDS[:9], 12))
    assert ticket.ids == expected.ids
    assert len(calls) == len(set(calls)) == 14


@pytest.mark.usefixtures("cpu_kernels")
def test_a_loaded_model_holds_its_layers_once_and_needs_its_file_no_more(tmp_path):
    require_our_matmul()
    folder = tiny.save_model(tmp_path, "llama")
    bench, stock = Bench(folder), deepcopy(tiny.load_stock(folder))  # which maps the file
    with bench.generator():
        layers = bench.saved.loaded.placement.model.model.layers
    assert all(weight.is_meta for weight in layers.parameters() if weight.ndim == 2)
    file = folder / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    with bench.saved.loaded.for_generation(9, 12, 1) as generator:
        written(generator, ticket := bench.ticket(IDS[:9], 12))
    assert_greedy(stock, [ticket])


@pytest.mark.usefixtures("cpu_kernels")
@pytest.mark.parametrize(
    "options",
    [{"dora": True}, {"add_tokens": ["song", "<new>"]}, {"train_embeddings": True}],
    ids=lambda options: next(iter(options)),
)
def test_no_step_of_a_reply_builds_a_whole_weight(train, options, monkeypatch):
    require_our_matmul()
    run, built = train(learning_rate=0.05, **options), []
    bench, stock = Bench(run.path), run.model.float()
    ticket = bench.ticket([*IDS[:9], len(run.tokenizer) - 1], 12)
    for kind, name in ((Linear, "row_norms"), (TrainedRows, "within")):
        own = getattr(kind, name)
        monkeypatch.setattr(
            kind, name, lambda *args, own=own: built.append(made := own(*args)) or made
        )
    with bench.generator() as generator:
        tokens = written(generator, ticket)
    assert_greedy(stock, [ticket])
    ids = torch.tensor([ticket.request.ids + ticket.ids])
    logprobs = stock(input_ids=ids).logits[0, 9:-1].log_softmax(-1)
    assert [t.logprob for t in tokens] == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-4)
    assert sum(not isinstance(x, torch.nn.Parameter) for x in built) == 14 * ("dora" in options)


def test_dora_trains_the_same_whether_or_not_it_writes_replies_on_the_way(train):
    options = {"dora": True, "eval_every": 1, "keep": "last"}
    silent, writing = train("silent", **options), train("writing", **options, metric="exact_match")
    torch.testing.assert_close(tiny.weights_of(writing.path), tiny.weights_of(silent.path))
