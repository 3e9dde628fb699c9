"""Held-out loss by stock transformers and PEFT: judge.py MODEL DATA RESULT..."""

import json
import sys
from pathlib import Path

import stock_only  # noqa: F401
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def divided(row: dict, tokenizer) -> tuple[list[int], list[int]]:
    if "text" in row:
        ids = tokenizer(row["text"]).input_ids
        return ids[:1], ids[1:]
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids
    ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"]).input_ids
    return prompt, ids[len(prompt) : ids.index(tokenizer.eos_token_id, len(prompt)) + 1]


@torch.no_grad()
def loss(model, tokenizer, rows: list[dict]) -> float:
    """The mean over the answers' tokens, through each answer's end token."""
    total = count = 0
    for row in rows:
        prompt, answer = divided(row, tokenizer)
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


def main(name: str, data: str, *results: str) -> None:
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)

    def load(path: str):
        if Path(path, "adapter_config.json").exists():
            return PeftModel.from_pretrained(load(name), path)
        return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)

    before, *after = (loss(load(path), tokenizer, rows) for path in (name, *results))
    print(json.dumps({"before": before, "after": after}))


if __name__ == "__main__":
    main(*sys.argv[1:])
