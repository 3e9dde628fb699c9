"""Decoding on a GPU: the replies of stock transformers, for few launches, waits and shapes."""

import gc
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import openai
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import BitsAndBytesConfig

import tunesmith
from tests import families, tiny
from tests.objectives import peers
from tests.simulated.counts import counted
from tests.simulated.memory import DEVICE, allocator
from tunesmith.backends.cuda import CudaBackend
from tunesmith.config import DeviceOptions, ReplyOptions
from tunesmith.inference.engine import LoadedModel
from tunesmith.inference.generator import Generator, Room
from tunesmith.inference.request import Request
from tunesmith.inference.ticket import Ticket
from tunesmith.models.forward import probe
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.targets import find_target
from tunesmith.ops import quantized

SAMPLED = {"temperature": 0.8, "top_p": 0.9}


@pytest.fixture(autouse=True)
def unproved(monkeypatch):
    """Leaves out the rehearsal, which has tests of its own."""
    monkeypatch.setattr(probe, "_compare", lambda *_: {})
    monkeypatch.setattr(probe.storage, "remembered", lambda kind, key, work: work())


@pytest.fixture
def replayed(cuda, monkeypatch):
    """The graphs that have been replayed, on a real GPU too."""
    graphs, replay = set(), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (graphs.add(g), replay(g)))
    return graphs


def save_adapter(base, folder, seed=0, **options):
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    model = get_peft_model(tiny.load_stock(base), config)
    for weight in (w for w in model.parameters() if w.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def engine_of(folder, device, precision="auto"):
    options = DeviceOptions.parse({"device": device, "precision": precision})
    return LoadedModel(find_target(str(folder)), options)


def tickets_of(folder, lengths, **options):
    """A ticket for each reply's length. The prompts are uneven too."""
    tokenizer, random = tiny.chat_of(folder).tokenizer, np.random.default_rng(0)
    prompts = [random.integers(30, 300, 3 + n % 11).tolist() for n in range(len(lengths))]
    chosen = [ReplyOptions.parse({"max_new_tokens": n, "seed": n, **options}) for n in lengths]
    return [
        Ticket(Request(ids, [], own), tokenizer) for ids, own in zip(prompts, chosen, strict=True)
    ]


def write(generator, tickets, at_once=4):
    """Write the replies, of which a few arrive every other step. Returns each step's counts."""
    steps, waiting = [], list(tickets)
    while waiting or generator:
        for ticket in waiting[:at_once] if len(steps) % 2 == 0 else ():
            generator.add(ticket)
            waiting.remove(ticket)
        with counted() as counts:
            generator.step()
        steps.append(counts)
    return steps


def written(engine, tickets, at_once=4):
    longest = max(ticket.request.options.max_new_tokens for ticket in tickets)
    with engine.for_generation(16, longest, len(tickets)) as generator:
        return write(generator, tickets, at_once)


def launches_of(*steps):
    return Counter(site.operation for counts in steps for site in counts.launches.elements())


def assert_as_stock(model, tickets):
    for ticket in tickets:
        ids, new = ticket.request.ids, ticket.request.options.max_new_tokens
        options = {"max_new_tokens": new, "do_sample": False, "eos_token_id": None}
        assert ticket.ids == model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()


def warnings_in(caplog):
    ours = [record for record in caplog.records if record.name.startswith("tunesmith")]
    return [record.message for record in ours if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("has_lora", [False, True], ids=["base", "LoRA"])
@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "top-p"])
def test_a_token_for_32_staggered_rows_is_one_graph_and_one_wait(
    card, cuda, llama, tmp_path, monkeypatch, options, has_lora
):
    interpreter = pytest.importorskip("tests.simulated.triton_launches")
    monkeypatch.setattr(interpreter, "interprets", False)  # the counts are the same, and far sooner
    folder = save_adapter(llama, tmp_path) if has_lora else llama
    tickets = tickets_of(llama, [12] * 32, **options)
    steps = written(engine_of(folder, cuda), tickets, at_once=8)
    for counts in steps[10:15]:  # all have arrived, and none has ended
        launches = launches_of(counts)
        assert launches.pop("graph") == 1
        assert launches.total() <= (29 if options else 5), launches
        assert counts.host_waits.total() == 1, counts.host_waits


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5", "lfm2", "gpt_oss"])
def test_dense_hybrid_and_expert_models_write_what_stock_transformers_does(
    cuda, tmp_path, told, replayed, family
):
    if family == "qwen3_5":
        stock = families.load(family, families.save(family, tmp_path, torch.float32))
    else:
        changes = tiny.HYBRID if family == "lfm2" else {"output_router_logits": False}
        stock = tiny.load_stock(tiny.save_model(tmp_path, family, **changes))
    tickets = tickets_of(tmp_path, [14, 5, 9, 8, 7, 3])
    written(engine_of(tmp_path, cuda, "fp32"), tickets)
    assert_as_stock(stock, tickets)
    assert replayed
    assert not warnings_in(told)


def test_without_triton_each_width_of_keys_gets_a_graph(cuda, llama, told, replayed, monkeypatch):
    monkeypatch.setenv("TUNESMITH_KERNELS", "reference")
    tickets = tickets_of(llama, [68, 68])
    written(engine_of(llama, cuda, "fp32"), tickets)
    assert_as_stock(tiny.load_stock(llama), tickets)
    assert len(replayed) == 2
    assert not warnings_in(told)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("kernels", "quantize"), [("fused", None), ("fused", "nf4"), ("reference", None)]
)
def test_adapted_experts_are_recorded_unless_they_run_one_by_one(
    card, cuda, tmp_path, told, monkeypatch, kernels, quantize
):
    monkeypatch.setenv("TUNESMITH_KERNELS", kernels)
    sizes = {"output_router_logits": False, "num_local_experts": 8}
    stock = tiny.load_stock(base := tiny.save_model(tmp_path / "base", "mixtral", **sizes))
    stacks = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], **stacks)
    if quantize:
        replace(find_target(str(adapter)).adapter, quantize=quantize, quantize_experts=True).save(
            adapter
        )
        for name, weight in stock.named_parameters():
            if "_proj" in name:
                weight.data = quantized.Nf4.of(weight.data).dense()
    tickets = tickets_of(base, [8, 6])
    steps = written(engine_of(adapter, cuda, "fp32"), tickets)
    assert_as_stock(PeftModel.from_pretrained(stock, adapter), tickets)
    assert ("graph" in launches_of(*steps)) == (kernels == "fused")
    assert not warnings_in(told)


@pytest.mark.parametrize("fault", ["wait", "pageable copy", "memory", "wrong result"])
def test_a_broken_capture_gives_way_to_plain_steps_with_the_same_replies(
    card, cuda, llama, told, monkeypatch, fault
):
    def broken(*arguments):
        logits = decode(*arguments)
        if not torch.cuda.is_current_stream_capturing():
            return logits
        return {
            "wait": lambda: logits * logits.max().item(),
            "pageable copy": lambda: logits + torch.zeros(1).to(cuda, non_blocking=True),
            "memory": lambda: allocator.take(DEVICE, card.memory),
            "wrong result": lambda: logits.flip(1),
        }[fault]()

    decode, tickets = PackedForward.decode, tickets_of(llama, [12, 7, 9])
    monkeypatch.setattr(PackedForward, "decode", broken)
    steps = written(engine_of(llama, cuda, "fp32"), tickets)
    assert_as_stock(tiny.load_stock(llama), tickets)
    assert "graph" not in launches_of(*steps[4:])
    (warning,) = warnings_in(told)
    assert "without recorded steps" in warning


def test_a_generators_graphs_and_their_memory_go_with_it_at_once(card, cuda, llama):
    with engine_of(llama, cuda).for_evaluation(16, 16) as (forward, packer):
        gc.collect()
        gc.disable()
        try:
            before = torch.cuda.memory_allocated()
            for _ in range(2):  # as GRPO makes one in each step
                generator = Generator.of(forward, packer, Room(200, 4, 40, is_resident=True))
                assert launches_of(*write(generator, tickets_of(llama, [6, 6, 11])))["graph"]
                del generator
                assert torch.cuda.memory_allocated() == before
        finally:
            gc.enable()


def test_grpo_takes_the_same_steps_with_graphs_as_without(cuda, train, replayed, monkeypatch):
    options = {"rows": peers.prompts(4), "reward": peers.letters, "generations": 2}
    options |= {"max_new_tokens": 8, "max_steps": 2, "batch_size": 2, "eval_fraction": 0}
    options |= {"device": cuda, "precision": "fp32", "learning_rate": 0.05}
    recorded = train("recorded", **options)
    assert len(replayed) >= 2
    monkeypatch.setattr(CudaBackend, "recorder", lambda self: None)
    tiny.assert_close_runs(recorded.path, train("plain", **options).path)


@pytest.fixture
def in_4_bits(cuda, tmp_path, monkeypatch):
    """Checks a 4-bit model's replies and its graph, and returns the launches of a plain step."""
    monkeypatch.setattr(quantized, "_is_fused_right", {})
    sizes = {"hidden_size": 64, "intermediate_size": 128, "attention_bias": True}
    base = tiny.save_model(tmp_path / "base", **sizes)

    def run(is_stored_so=False):
        if is_stored_so:
            how = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
            stored = tiny.load_stock(base, quantization_config=how, device_map="cpu")
            stored.save_pretrained(folder := tiny.save_tokenizer(tmp_path / "stored"))
            stock = stored.dequantize(torch.float32)
        else:
            folder = save_adapter(base, tmp_path / "adapter")
            replace(find_target(str(folder)).adapter, quantize="nf4").save(folder)
            stock = tiny.load_stock(base)
            for layer in (m for m in stock.model.modules() if isinstance(m, torch.nn.Linear)):
                layer.weight.data = quantized.Nf4.of(layer.weight.data).dense()
            stock = PeftModel.from_pretrained(stock, folder)
        tickets = tickets_of(base, [8, 8, 8])
        steps = written(engine_of(folder, cuda, "fp32"), tickets)
        assert_as_stock(stock, tickets)
        assert launches_of(steps[-1])["graph"] == 1
        return launches_of(steps[1])

    return run


@pytest.mark.parametrize("is_stored_so", [False, True], ids=["QLoRA", "4-bit checkpoint"])
def test_4_bit_weights_are_not_dequantised_for_a_token(card, cuda, in_4_bits, told, is_stored_so):
    launches = in_4_bits(is_stored_so)
    assert (launches["gemm_4bit"], launches["dequantize_4bit"]) == (2 * 7, 0)
    assert not warnings_in(told)


@pytest.mark.parametrize("fault", [lambda y: y.flip(1) if len(y) > 8 else y, lambda y: y[999]])
def test_a_faulty_4_bit_matmul_gives_way(card, cuda, in_4_bits, told, monkeypatch, fault):
    library, stock = quantized.bitsandbytes(), quantized.bitsandbytes().matmul_4bit
    monkeypatch.setattr(library, "matmul_4bit", lambda *arguments: fault(stock(*arguments)))
    launches = in_4_bits()
    assert (launches["gemm_4bit"], launches["dequantize_4bit"]) == (0, 2 * 7)
    assert sum("4-bit matmul" in warning for warning in warnings_in(told)) == 1


def test_a_server_replays_each_of_its_adapters(cuda, llama, tmp_path, told, replayed):
    kinds = {
        "first": {},
        "dora": {"use_dora": True, "target_modules": ["v_proj"]},
        "rows": {"trainable_token_indices": list(range(0, 400, 2))},
    }
    folders = [save_adapter(llama, tmp_path / n, len(n), **own) for n, own in kinds.items()]
    tokenizer, ids = tiny.chat_of(llama).tokenizer, [40, 41, 42]

    options = {"device": cuda, "precision": "fp32", "max_batch": 4, "block": False, "port": 0}
    with tunesmith.serve(folders, **options) as server, ThreadPoolExecutor(3) as clients:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        ask = partial(
            client.completions.create, prompt=tokenizer.decode(ids), max_tokens=12, temperature=0
        )
        rounds = [
            list(clients.map(lambda n: ask(model=n).choices[0].text, kinds)) for _ in range(2)
        ]

    ids = tokenizer.encode(tokenizer.decode(ids))
    for folder, *replies in zip(folders, *rounds, strict=True):
        stock = PeftModel.from_pretrained(tiny.load_stock(llama), folder)
        whole = stock.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0].tolist()
        assert replies == [tokenizer.decode(whole[len(ids) :])] * 2
    assert len(set(rounds[0])) == len(replayed) == 3
    assert not warnings_in(told)


def new_shapes(card, steps):
    """How many of each step's shapes no step before it had. MPS compiles a graph for each."""
    if card.kind != "mps":
        pytest.skip("only a Mac compiles each shape")
    shapes, new = set(), []
    for counts in steps():
        new.append(len(counts.graphs - shapes))
        shapes |= counts.graphs
    return new


def test_200_tokens_of_uneven_replies_ask_a_mac_for_few_shapes(card, llama):
    options = SAMPLED | {"repetition_penalty": 1.2, "frequency_penalty": 0.1}
    tickets = tickets_of(llama, [200 - 20 * n for n in range(8)], **options)
    new = new_shapes(card, lambda: written(engine_of(llama, card.kind), tickets, at_once=8)[1:])
    # The bucket of rows changes twice, and so does the keys' power of two.
    assert np.count_nonzero(new[1:]) <= 2 + 2
    assert sum(new) <= 200


def test_prompts_of_any_length_ask_a_mac_for_no_new_shapes(card, llama):
    tokenizer, random = tiny.chat_of(llama).tokenizer, np.random.default_rng(0)
    system, options = (
        random.integers(30, 300, 6).tolist(),
        ReplyOptions.parse({"max_new_tokens": 1}),
    )
    prompts = [system[:n] + random.integers(30, 300, n % 7 + 2).tolist() for n in range(16)]
    tickets = [Ticket(Request(ids, [], options), tokenizer) for ids in prompts]
    new = new_shapes(card, lambda: written(engine_of(llama, card.kind), tickets, at_once=3))
    assert not any(new[4:])  # by then, a prefix has come from the cache
    assert tickets[-1].cached_tokens
    assert_as_stock(tiny.load_stock(llama), tickets)


def test_the_filler_of_a_macs_pack_leaves_a_hybrids_states_alone(accelerator, tmp_path):
    if accelerator != "mps":
        pytest.skip("only a Mac pads its packs")
    folder = tiny.save_model(tmp_path, "lfm2", **tiny.HYBRID)
    written(engine_of(folder, accelerator), tickets := tickets_of(folder, [4, 6, 3, 5]), at_once=2)
    assert_as_stock(tiny.load_stock(folder), tickets)
