"""Rows for each objective, and TRL's own trainers with settings that match ours."""

import tempfile

import pytest
import torch
import transformers

from tests import tiny

STEPS, RATE = 3, 1e-3
OURS = {"method": "full", "max_steps": STEPS, "learning_rate": RATE, "schedule": "constant"}
OURS |= {"warmup": 0, "max_grad_norm": 0, "eval_fraction": 0, "shuffle": False, "precision": "fp32"}
# Adam's first steps would blow up the rounding in a gradient that is nearly 0.
OURS |= {"epsilon": 1e-3}


def pairs(count):
    """Of uneven lengths. Some answers begin alike."""
    return [
        {
            "prompt": row["question"],
            "chosen": "sea " + row["answer"],
            "rejected": "sea moon" if n % 3 == 0 else "moon" + " run" * (n % 7),
        }
        for n, row in enumerate(tiny.questions(count))
    ]


def labelled(count):
    return [
        {"prompt": row["prompt"], "completion": row["rejected" if n % 2 else "chosen"]}
        | {"label": n % 2 == 0}
        for n, row in enumerate(pairs(count))
    ]


def prompts(count):
    return [
        {"prompt": row["question"], "wanted": "aeiou"[n % 5]}
        for n, row in enumerate(tiny.questions(count))
    ]


def letters(completions, wanted, **kwargs):
    """A reward that a random model's replies differ in."""
    return [
        text.count(letter) + len(text) / 100
        for text, letter in zip(completions, wanted, strict=True)
    ]


def rendered(model, rows):
    """The rows with their prompts through the chat template, as TRL takes plain text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def render(text):
        turns = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    return [row | {"prompt": render(row["prompt"])} for row in rows]


def trl_trainer(kind, config, model, rows, batch=None, arguments=None, **options):
    import datasets

    settings = config(
        output_dir=tempfile.mkdtemp(),
        per_device_train_batch_size=batch or len(rows),
        max_steps=STEPS,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        adam_epsilon=OURS["epsilon"],
        max_grad_norm=0,
        logging_steps=1,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    return kind(
        model=tiny.load_stock(model),
        args=settings,
        train_dataset=datasets.Dataset.from_list(rendered(model, rows)),
        # Some of its trainers put a start token in front of a prompt that has none.
        processing_class=transformers.AutoTokenizer.from_pretrained(
            model, pad_token="</s>", bos_token="<|im_start|>"
        ),
        **arguments or {},
    )


def steps_of(trainer):
    """Train, and return each step's log and its gradients."""
    gradients = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            named = sorted(model.named_parameters())
            gradients.append(torch.cat([p.grad.flatten() for _, p in named if p.requires_grad]))

    trainer.add_callback(Recorder())
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row], gradients


def assert_same_steps(run, gradients, theirs):
    logs, their_gradients = theirs
    losses = [row["loss"] for row in tiny.metrics_of(run.path)]
    assert losses == pytest.approx([row["loss"] for row in logs], rel=1e-3, abs=1e-4), losses
    for ours, other in zip(gradients, their_gradients, strict=True):
        assert (ours - other).norm() < 1e-3 * other.norm()
