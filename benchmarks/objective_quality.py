"""What DPO, GRPO and distillation learn with the defaults. Stock transformers is the judge.

python benchmarks/objective_quality.py DATA FOLDER dpo [--trl-rate 1e-4] | grpo | distill
"""

import argparse
import json
import random
import re
import time
from pathlib import Path

import stock_only  # noqa: F401
import torch
from peft import PeftModel
from processes import HERE, run_json
from tasks import Rows, instructions, lines, shuffled
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import write_jsonl

import tunesmith

MODEL, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
TEST_ROWS = 100


def turn(role: str, content: str) -> list[dict]:
    return [{"role": role, "content": content}]


def asked(row: dict) -> list[dict]:
    return turn("user", f"{row['instruction']}\n\n{row['input']}".strip())


def stock(name: str, adapter: Path | None = None) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model


@torch.no_grad()
def predictions(model: torch.nn.Module, tokenizer: object, chat: list[dict]) -> tuple:
    """The log-probabilities [answer tokens, vocabulary] of a chat's last answer, and its tokens."""
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(chat[-1]["content"] + tokenizer.eos_token)
    logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits
    return logits[0].log_softmax(-1), torch.tensor(answer)


def replies(model: torch.nn.Module, prompts: list, limit: int) -> list[tuple[str, bool]]:
    """The greedy reply to each prompt, and whether it stopped."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    written = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[
        :, inputs["input_ids"].shape[1] :
    ]
    return [
        (tokenizer.decode(ids, skip_special_tokens=True), tokenizer.eos_token_id in ids)
        for ids in written
    ]


def polite_pairs(data: Path) -> tuple[Rows, Rows]:
    """Raschka's pairs of a polite and a plain answer, to train on and to test on."""
    rows = [
        {"prompt": asked(row)}
        | {side: turn("assistant", row[side]) for side in ("chosen", "rejected")}
        for row in shuffled(json.loads((data / "polite_preferences.json").read_text()))
    ]
    return rows[TEST_ROWS:], rows[:TEST_ROWS]


def margins_of(model: torch.nn.Module, tokenizer: object, pairs: Rows) -> torch.Tensor:
    """For each pair, log p(chosen) - log p(rejected)."""
    chats = (row["prompt"] + row[side] for row in pairs for side in ("chosen", "rejected"))
    sides = (predictions(model, tokenizer, chat) for chat in chats)
    sums = torch.tensor([found.gather(1, ids[:, None]).sum() for found, ids in sides])
    return sums[::2] - sums[1::2]


def dpo(args: argparse.Namespace) -> None:
    train, test = polite_pairs(args.data)
    data = write_jsonl(args.folder / "pairs.jsonl", train)
    if args.trl_rate:
        settings = {"batch_size": 8, "epochs": 1, "learning_rate": args.trl_rate}
        (config := args.folder / "trl.json").write_text(json.dumps(settings))
        run_json(
            HERE / "trl_objective_peer.py",
            MODEL,
            data,
            config,
            "-o",
            args.folder / "run",
            *args.trl.split(),
        )
    else:
        print(tunesmith.train(MODEL, data, output=args.folder / "run", **args.set).summary.verdict)
    tokenizer, margins = AutoTokenizer.from_pretrained(MODEL), []
    for model in (stock(MODEL), stock(MODEL, args.folder / "run/adapter")):
        margins.append(margins_of(model, tokenizer, test))
        written = replies(model, [row["prompt"] for row in test[:24]], 128)
        print(f"{sum(stopped for _, stopped in written)} of 24 replies stop:", written[:4])
    print(f"Preference accuracy: {(margins[1] > margins[0]).float().mean():.0%} of {len(test)}")


def comparisons(count: int) -> Rows:
    """Which of two numbers under 100 is larger, with no two numbers twice."""
    draw = random.Random(0)
    pairs = draw.sample([(a, b) for a in range(10, 100) for b in range(10, a)], count)
    asked = ("Which number is larger, {} or {}?".format(*draw.sample(pair, 2)) for pair in pairs)
    return [{"question": q, "answer": str(a)} for q, (a, _) in zip(asked, pairs, strict=True)]


def names_the_larger(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Whether a reply says that the right number is larger, and never says so of another.

    `final_number` will not do: it pays for "65 is larger than 93", and the model learns just that.
    """
    claims = (
        set(re.findall(r"(\d+) is (?:the )?(?:larger|greater)", text)) for text in completions
    )
    return [float(named == {right}) for named, right in zip(claims, answer, strict=True)]


def grpo(args: argparse.Namespace) -> None:
    rows, began = comparisons(200 + 300), time.monotonic()
    options = {"reward": names_the_larger, "max_new_tokens": 32} | args.set
    run = tunesmith.train(MODEL, rows[200:], output=args.folder / "run", **options)
    print(f"{(time.monotonic() - began) / 60:.1f} minutes.", run.summary.verdict)
    for model in (stock(MODEL), stock(MODEL, run.path / "adapter")):
        written = replies(model, [turn("user", row["question"]) for row in rows[:200]], 32)
        right = names_the_larger([text for text, _ in written], [r["answer"] for r in rows[:200]])
        print(f"{sum(right) / len(right):.1%} of {len(right)} are right:", written[:4])


def distill(args: argparse.Namespace) -> None:
    """Both students train on the teacher's replies, in the same steps."""
    train, test = ([{"prompt": asked(row)} for row in rows] for rows in instructions(args.data))
    options = {"teacher": TEACHER, "max_new_tokens": 128, "eval_data": test[:TEST_ROWS]}
    text = tunesmith.train(MODEL, train, output=args.folder / "text", **options)
    written, held_out = (
        text.path / f"lessons/{name}-1.jsonl" for name in ("answers", "eval-answers")
    )
    options = {"teacher": TEACHER, "eval_data": held_out, "max_steps": text.summary.steps}
    logits = tunesmith.train(MODEL, written, output=args.folder / "logits", **options | args.set)
    students = {"base": None, "text": text.path / "adapter", "logits": logits.path / "adapter"}
    students = {name: stock(MODEL, adapter) for name, adapter in students.items()}
    tokenizer, teacher = AutoTokenizer.from_pretrained(MODEL), stock(TEACHER)
    found = {name: [] for name in students}
    for row in lines(held_out):
        theirs = predictions(teacher, tokenizer, row["messages"])[0]
        for name, student in students.items():
            ours = predictions(student, tokenizer, row["messages"])[0]
            agrees = ours.argmax(1) == theirs.argmax(1)
            found[name].append(torch.stack([(theirs.exp() * (theirs - ours)).sum(1), agrees], 1))
    print(f"{text.summary.steps} steps; {len(lines(held_out))} held-out chats.")
    for name, parts in found.items():
        divergence, agreement = torch.cat(parts).mean(0)
        print(f"{name}: KL {divergence:.3f}, and the teacher's likeliest token at {agreement:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("objective", choices=["dpo", "grpo", "distill"])
    parser.add_argument("--set", type=json.loads, default={}, help="options, as JSON")
    parser.add_argument("--trl-rate", type=float, help="train with TRL, at this learning rate")
    parser.add_argument("--trl", default="", help="flags for the peer")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    {"dpo": dpo, "grpo": grpo, "distill": distill}[args.objective](args)


if __name__ == "__main__":
    main()
