"""What a real step asks of a GPU, counted on the simulated one.

The model is Llama-3-8B at a sixteenth of its width. A layer's share is the difference between two
depths, and a token's between two batches, so what a step pays only once is left out.
"""

import pytest
import torch

from tests import tiny
from tests.simulated.counts import counted
from tunesmith.training.step import TrainStep

NARROWER = 16
SHAPE = {"hidden_size": 4096 // NARROWER, "intermediate_size": 14336 // NARROWER}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "initializer_range": 0.02}
MIXTURE = {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 128, "head_dim": 16}
MIXTURE |= {"num_experts_per_tok": 8, "norm_topk_prob": True}


@pytest.fixture
def second_step(card, cuda, unproved, train, tmp_path, monkeypatch):
    """Trains with LoRA in half precision, and returns the second step's counts and its tokens."""
    steps, run = [], TrainStep.run

    def counted_run(self, batch):
        with counted() as counts:
            record = run(self, batch)
        assert len(batch.packs) == 1
        steps.append((counts, record.computed_tokens))
        return record

    def measure(depth, rows, family="llama", shape=SHAPE, **changes):
        model = tiny.save_model(
            tmp_path / f"{depth}", family, dtype=torch.bfloat16, num_hidden_layers=depth, **shape
        )
        data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.questions(rows))
        options = {"batch_size": rows, "max_steps": 2, "rank": 16, "eval_fraction": 0} | changes
        train(f"run-{depth}-{rows}", model, data, device=cuda, checkpoint_every=0, **options)
        return steps[-1]

    monkeypatch.setattr(TrainStep, "run", counted_run)
    return measure


def test_a_layer_takes_few_launches_and_little_traffic_whatever_the_batch(second_step, card):
    launches, traffic, tokens = [], [], []
    for rows in (2, 8):
        (shallow, _), (deep, count) = second_step(1, rows), second_step(2, rows)
        launches.append(deep.launches - shallow.launches)
        traffic.append(deep.elementwise_bytes - shallow.elementwise_bytes)
        tokens.append(count)
    by_site = traffic[1] - traffic[0]
    per_token = by_site.total() / (tokens[1] - tokens[0]) * NARROWER

    # Without flash attention, k and v are repeated for each head, and their gradients summed.
    most = 90 if card.is_ampere_or_newer else 94
    assert launches[0].total() == launches[1].total() <= most, launches[1].most_common()
    assert per_token <= 650e3, by_site.most_common()


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_lora_on_128_experts_takes_few_launches_and_no_wait(second_step, card, quantize):
    if not card.is_ampere_or_newer:
        pytest.skip("a T4 runs its experts one by one")
    (shallow, _), (deep, _) = (
        second_step(depth, 4, "qwen3_moe", MIXTURE, quantize=quantize) for depth in (1, 2)
    )
    launches = deep.launches - shallow.launches
    assert launches.total() <= (165 if quantize else 150), launches.most_common()
    assert sum(n for site, n in launches.items() if site.operation == "_grouped_mm") == 2 * 8
    assert deep.host_waits.total() <= 2, deep.host_waits.most_common()


def test_the_host_waits_twice_in_a_step(second_step):
    waits = second_step(1, 2)[0].host_waits
    assert waits.total() <= 2, waits.most_common()


def test_offloading_neither_waits_nor_copies_on_the_compute_stream(second_step):
    usual, _ = second_step(3, 2)
    offloading = {"offload_activations": True, "offload_optimizer": True, "stream_layers": 3}
    counts, _ = second_step(3, 2, stream_from="host", overwrite=True, **offloading)
    assert counts.transferred_bytes.total() > 100 * usual.transferred_bytes.total()
    assert counts.compute_stream_transfers.total() == usual.compute_stream_transfers.total()
    assert counts.host_waits.total() <= 2, counts.host_waits.most_common()
