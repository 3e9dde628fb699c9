"""The plan against what a real step takes on the simulated cards.

The models are well-known ones at a sixteenth of their width, with packs as much shorter.
"""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.simulated.counts import counted
from tests.simulated.memory import allocator
from tunesmith.backends import BACKENDS, machines
from tunesmith.backends.cuda import attention
from tunesmith.backends.devices import choose_compute
from tunesmith.config import MemoryOptions, ReplyOptions
from tunesmith.data.batching.packing import Packer
from tunesmith.inference import sampling
from tunesmith.inference.request import Request
from tunesmith.inference.ticket import Ticket
from tunesmith.memory import estimate, timing, workload
from tunesmith.memory.job import PlannedJob
from tunesmith.memory.model_shape import ModelShape
from tunesmith.models.forward import probe
from tunesmith.models.sources import ModelSource, Repository
from tunesmith.training import oom
from tunesmith.training.step import TrainStep

COMMON = {"initializer_range": 0.02, "max_position_embeddings": 4096, "num_attention_heads": 8}
EXPERTS = {"output_router_logits": False, "num_key_value_heads": 2, "head_dim": 32}
SHAPES = {
    "llama": {"hidden_size": 256, "intermediate_size": 896, "num_key_value_heads": 2},
    "qwen3": {"hidden_size": 64, "intermediate_size": 192, "num_key_value_heads": 4},
    "gpt_oss": EXPERTS
    | {"hidden_size": 176, "intermediate_size": 176, "num_local_experts": 8}
    | {"num_experts_per_tok": 4, "sliding_window": 8, "layer_types": None},
    "qwen3_moe": EXPERTS
    | {"hidden_size": 128, "moe_intermediate_size": 48, "num_experts": 16}
    | {"num_experts_per_tok": 8},
}


@dataclasses.dataclass
class Step:
    job: object
    options: object
    launches: int = 0
    transient: int = 0  # bytes at the peak, beyond those held between steps

    @property
    def planned(self):
        memory = estimate.training(self.job, self.options)
        return memory.activations + memory.logits


@pytest.fixture
def step_of(card, cuda, train, tmp_path, monkeypatch):
    """Trains on the rows in one step, and returns what was planned and what was counted."""
    steps, run, start = [], TrainStep.run, oom.LivePlan.__init__
    monkeypatch.setattr(probe, "_compare", lambda *_: {})
    monkeypatch.setattr(BACKENDS[cuda], "chunk_logits", 2**15)

    def noting_the_plan(self, spec, *others):
        steps.append(Step(spec.job, spec.plan.levers))
        start(self, spec, *others)

    def counted_run(self, batch):
        self.state.loss_scale = 1.0  # or in fp16 the step would overflow, and be repeated
        held = allocator.allocated
        with counted() as counts:
            record = run(self, batch)
        steps[-1].launches, steps[-1].transient = counts.launches.total(), counts.peak_bytes - held
        return record

    def measure(family, rows, **options):
        sizes = COMMON | SHAPES.get(family, {})
        name = f"{family}-{len(steps)}"
        model = tiny.save_model(tmp_path / name, family, dtype=torch.bfloat16, **sizes)
        options |= {"batch_size": len(rows), "max_steps": 1, "eval_fraction": 0, "rank": 1}
        options |= {"max_length": 1024}
        train(f"run-{name}", model, rows, device=cuda, checkpoint_every=0, **options)
        return steps[-1]

    monkeypatch.setattr(oom.LivePlan, "__init__", noting_the_plan)
    monkeypatch.setattr(TrainStep, "run", counted_run)
    return measure


def digits(count, first=1):
    """Text in which each character is a token."""
    return "".join(str((first + n * n) % 10) for n in range(count))


CHECKPOINTED = {"recompute_layers": 2, "offload_activations": True}
TILED = CHECKPOINTED | {"tile_tokens": 128}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", CHECKPOINTED),
        ("llama", TILED),
        pytest.param("llama", TILED | {"method": "full"}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", TILED, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", CHECKPOINTED, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_peak_of_a_long_sequence_is_as_planned(step_of, monkeypatch, family, options):
    monkeypatch.setattr(attention, "LONG_PACK", 128)
    assert_as_planned(step_of(family, [{"text": digits(511)}], **options))


@pytest.mark.slow
def test_and_so_with_gpt_oss_s_own_proportions(step_of, monkeypatch):
    """With many tiles and eight KV heads, as at 750,000 tokens, the peak is in attention."""
    monkeypatch.setattr(attention, "LONG_PACK", 128)
    sizes = {"hidden_size": 360, "intermediate_size": 360, "num_attention_heads": 64}
    sizes |= {"num_key_value_heads": 8, "head_dim": 8, "num_local_experts": 4}
    monkeypatch.setitem(SHAPES, "gpt_oss", SHAPES["gpt_oss"] | sizes)
    options = CHECKPOINTED | {"tile_tokens": 32}
    assert_as_planned(step_of("gpt_oss", [{"text": digits(1023)}], **options))


@pytest.mark.parametrize("options", [{}, CHECKPOINTED], ids=str)
def test_the_peak_with_a_long_shared_prefix_is_as_planned(step_of, options):
    rows = [{"prompt": digits(400) + f" {n}", "completion": digits(8, n)} for n in range(16)]
    step = step_of("qwen3", rows, **options)
    assert step.job.workload.inherited > 15 * 400
    assert_as_planned(step)


def test_the_peak_of_one_long_sequence_among_short_ones_is_as_planned(step_of):
    """Attention's workspace grows with the number of sequences."""
    rows = [{"text": f"{n} " + digits(5 if n else 400)} for n in range(24)]
    assert_as_planned(step_of("qwen3", rows, **CHECKPOINTED))


def assert_as_planned(step):
    assert 0.95 < step.planned / step.transient < 1.3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"path": "plain"}),
        ("qwen3_moe", {}),
        pytest.param("llama", {"method": "full"}, marks=pytest.mark.slow),
        pytest.param("llama", {"dropout": 0.1}, marks=pytest.mark.slow),
        pytest.param("llama", {"quantize": "nf4"}, marks=pytest.mark.slow),
        pytest.param("llama", CHECKPOINTED | {"tile_tokens": 16}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_launches_of_a_step_are_as_planned(step_of, family, options):
    step = step_of(family, [{"text": digits(63)}], **options)
    assert timing.launches(step.job, step.options) == pytest.approx(step.launches, rel=0.2)


def test_sampling_has_room_to_sort_for_top_p(card, cuda, llama):
    """The simulated sort takes no scratch, which in torch's source is 20 bytes a value."""
    rows, vocabulary = 256, tiny.VOCABULARY
    request = Request([5], [], ReplyOptions(temperature=1.0, top_p=0.9, seed=0))
    tokenizer = tiny.chat_of(llama).tokenizer
    tickets = [Ticket(request, tokenizer) for _ in range(rows)]
    held = allocator.allocated
    with counted() as counts:
        sampling.advance(tickets, torch.zeros(rows, vocabulary, device=cuda))
    shape = ModelShape(ModelSource(Repository("model", Path(), "0"), tiny.config_of("llama")))
    work = workload.of_generation(1, rows, 1000, Packer(1000))
    job = PlannedJob(shape, work, machines.other_machine("t4", None, None), "inference", True)
    planned = estimate.evaluation(job, MemoryOptions(1000)).logits
    real = counts.peak_bytes - held + 20 * rows * vocabulary
    assert planned == pytest.approx(real, rel=0.05)


def test_workers_plan_for_the_smallest_of_their_gpus(card, cuda, monkeypatch):
    compute, own = choose_compute(cuda, "fp32", None), torch.cuda.get_device_properties(0)
    alone = machines.this_machine(compute, None).budget
    smaller = SimpleNamespace(total_memory=own.total_memory - 2**32)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda n=None: smaller if n == 2 else own
    )
    budgets = [machines.this_machine(compute, None, workers).budget for workers in (2, 3)]
    assert budgets == pytest.approx([alone, alone - 2**32], rel=1e-3)
