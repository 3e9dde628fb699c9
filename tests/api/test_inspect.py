"""`inspect` in a process without torch gives what it gives in this one, which has torch."""

import dataclasses
import json

import pytest
import torch

import tunesmith
from tests import tiny
from tests.api.test_imports import fresh

INSPECT = """
import dataclasses, json, sys, tunesmith
seen = tunesmith.inspect(sys.argv[1], json.loads(sys.argv[2]), limit=0)
print(json.dumps([dataclasses.asdict(seen), "torch" in sys.modules]))
"""
CHATS = tiny.questions(5)
PAIRS = [{"prompt": f"{n}+1=", "chosen": f"It is {n + 1}.", "rejected": "Ten"} for n in range(5)]


def assert_same_without_torch(model, rows):
    ((seen, has_torch),) = fresh(INSPECT, model, json.dumps(rows), folder=model.parent)
    assert seen == dataclasses.asdict(tunesmith.inspect(model, rows, limit=0))
    assert not has_torch


@pytest.mark.parametrize("rows", [CHATS, PAIRS, [{"text": "The river froze."}]])
def test_each_kind_of_row(llama, rows):
    assert_same_without_torch(llama, rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_untrained_markers_are_found(tmp_path, dtype):
    model = tiny.random_model("llama").to(dtype)
    model.get_input_embeddings().weight.data[[2, 3]] = 0
    model.save_pretrained(tmp_path / "base")
    assert_same_without_torch(tiny.save_tokenizer(tmp_path / "base"), CHATS)


def test_a_changed_template_is_not_read_from_the_cache(tmp_path):
    model = tiny.save_model(tmp_path / "base")
    assert_same_without_torch(model, CHATS)
    assert_same_without_torch(tiny.save_tokenizer(model, "Hello. " + tiny.CHATML), CHATS)


def test_the_same_process_can_then_train(llama, tmp_path):
    train = "tunesmith.train(sys.argv[1], json.loads(sys.argv[2]), max_steps=1, preserve=0)"
    ((_, has_torch),) = fresh(INSPECT + train, llama, json.dumps(CHATS), folder=tmp_path)
    assert not has_torch
    assert list(tmp_path.glob("runs/*/adapter"))
