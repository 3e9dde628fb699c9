"""The keywords of the public functions, for editors and type checkers.

Generated from the options models by `python -m scripts.generate`. Do not edit.
"""

import datetime
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Auto = Literal["auto"]
PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class DeviceKeywords(TypedDict, total=False):
    """The keywords of `load`."""

    device: Literal["auto", "cpu", "cuda", "mps", "xla"] | None
    """Where to compute."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    """The arithmetic. Weights that train are always kept in fp32."""
    memory: str | None
    """The most memory to use, as `3GiB`: of a CUDA device, or else of the whole process. Default:
    what is free."""


class DataKeywords(TypedDict, total=False):
    """The keywords of every function that reads data."""

    max_length: int | Auto | None
    """Most tokens in one sequence. Longer chats are cut and longer documents are split. Default:
    2048, or the model's context if that is shorter."""
    train_on_prompt: bool | None
    """Put loss on prompts as well as on answers."""
    keep_special_tokens: bool | None
    """Read control tokens that are spelled out in `text` rows as real ones."""
    prompt_column: str | int | None
    """The column that holds the prompt, or several, as `title,body`."""
    answer_column: str | int | None
    """The column that holds the answer."""
    text_column: str | int | None
    """The column that holds a document."""
    system: str | None
    """A system prompt for each chat that has none."""
    subset: str | int | None
    """A Hub dataset's subset, or a workbook's sheet."""
    split: str | None
    """A dataset's split. Default: train."""
    chat_template: PathLike | Auto | None
    """A Jinja file, or `builtin`, which carries tools, system turns and reasoning. Also `plain`,
    `chatml`, `thinking` and `own`. Default: the model's own."""
    template_date: str | datetime.date | None
    """The date for a template that writes one, as 2026-01-31. Default: the day on which this data
    was first read."""
    code: bool | Auto | None
    """Read DATA as source code: paths as headings, and no secrets. Default: if a file is code, or a
    folder is mostly code or has a project's manifest."""
    fill_in_middle: float | None
    """The share of code that is rearranged for fill-in-the-middle, if the tokenizer has the tokens
    for it."""
    encoding: str | None
    """The character encoding of text files, as `cp1251` or `shift_jis`. Default: UTF-8, UTF-16,
    UTF-32 or Windows-1252, whichever the file is."""
    remove_secrets: bool | None
    """Take keys and passwords out of documents, as is always done for code."""
    fix_text: bool | None
    """Mend text that was decoded wrongly, as `cafÃ©`."""
    max_broken: float | None
    """Stop if more than this share of a file's rows is broken."""


class TaskKeywords(TypedDict, total=False):
    """The keywords of every function that runs benchmarks."""

    tasks: str | Sequence[str] | None
    """lm-eval's tasks or groups, as `winogrande`. `NAME=FILE` takes a task's rows from a file, and
    `none` sets aside a config file's."""
    few_shot: int | Auto | None
    """Solved items in front of each. Default: the task's own."""
    task_limit: int | Auto | None
    """Score only a task's first items."""
    task_folder: PathLike | Auto | None
    """A folder of your own tasks' YAML files."""
    run_code: bool | None
    """Allow tasks that run the model's code on this machine, unconfined."""


class PrepareKeywords(DataKeywords, total=False):
    """The keywords of `inspect` and `prepare`."""

    tokenizer: PathLike | Auto | None
    """From scratch: take this model's tokenizer. Default: MODEL's own."""
    vocab_size: int | Auto | None
    """From scratch: train a byte-level BPE tokenizer of this size on the data."""


class TrainKeywords(PrepareKeywords, TaskKeywords, DeviceKeywords, total=False):
    """The keywords of `train`."""

    questions: Paths | Auto | None
    """Rows of a `question` and a short `answer`, to measure recall on."""
    method: Literal["lora", "full"] | None
    """Train an adapter, or all weights."""
    from_scratch: bool | None
    """Take only MODEL's architecture and tokenizer. It implies full."""
    rank: int | None
    """LoRA's rank."""
    alpha: float | None
    """LoRA's update is scaled by alpha / rank."""
    dropout: float | None
    """Dropout on LoRA's input."""
    target_modules: str | Sequence[str] | None
    """The layers that LoRA adapts, as `q_proj,v_proj`. Default: all linear layers."""
    quantize: Literal["nf4", "int8"] | Auto | None
    """nf4 holds the frozen weights in 4 bits, for memory. int8 multiplies by them in 8 bits, for
    speed. Both change the result."""
    optimizer: Literal["adamw", "adamw8bit"] | None
    """adamw8bit holds AdamW's state in 8 bits. This changes the result."""
    epochs: float | Auto | None
    """Passes over the data. Default: 1 to 5, more for less data."""
    max_steps: int | Auto | None
    """Take this many optimizer steps, whatever `epochs` says."""
    max_tokens: float | Auto | None
    """Train on this many tokens, whatever `epochs` says. Default from scratch: 20 for each
    parameter, in at most 4 epochs."""
    batch_size: int | Auto | None
    """Examples in one optimizer step, over all devices; from scratch, blocks of `max_length`
    tokens. Default: by the amount of data."""
    per_device_batch_size: int | Auto | None
    """The other way to say it: `batch_size` is this times `devices`."""
    learning_rate: float | Auto | None
    """The peak rate. Default: by method and the model's width."""
    final_learning_rate: float | None
    """What the rate falls towards."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] | Auto | None
    """How the rate falls after warm-up. wsd holds it, and then falls linearly. Default: cosine, or
    from scratch wsd."""
    warmup: float | None
    """Steps of warm-up, or below 1 their share of the run."""
    decay: float | None
    """Steps of wsd's fall, or below 1 their share of the run."""
    weight_decay: float | Auto | None
    """AdamW's, on matrices only. Default: 0, or from scratch 0.1."""
    betas: Sequence[float] | Auto | None
    """AdamW's two. Default: 0.9 and 0.999, or from scratch 0.9 and 0.95."""
    epsilon: float | None
    """AdamW's."""
    max_grad_norm: float | None
    """Clip gradients to this; 0 does not clip."""
    seed: int | None
    """Decides the split, the order and new weights."""
    shuffle: bool | None
    """Take the examples in a new order each epoch."""
    stream: bool | None
    """Read DATA while training, and keep little of it. It needs `max_steps`."""
    weights: Sequence[float] | Auto | None
    """One for each DATA, as `3 1`: its share of an epoch's examples. Smaller sources repeat to fill
    theirs. Default: each example once."""
    eval_split: str | None
    """The split of `eval_data`, or without that of DATA, to measure it on."""
    eval_fraction: float | Auto | None
    """The share of the data to hold out when there is no `eval_data`; 0 holds nothing out. Default:
    5%, up to 200 examples."""
    eval_every: int | Auto | None
    """Steps between evaluations; 0 evaluates only before and after. Default: up to 10 times in a
    run."""
    eval_batches: int | Auto | None
    """Measure each held-out set on at most this many batches."""
    other_questions: Paths | Auto | None
    """As `questions`, but about other subjects: an answer that turns up has leaked."""
    samples: int | Auto | None
    """Examples to answer before and after, for the report. Default: 4, or 0 if layers are streamed
    or sharded."""
    checkpoint_every: int | Auto | None
    """Steps between checkpoints; 0 saves one only on Ctrl-C or SIGTERM. Default: every two minutes,
    or less often if saving is slow."""
    keep_checkpoints: int | None
    """How many of the newest checkpoints stay."""
    revision: str | None
    """The model's branch, tag or commit on the Hub."""
    devices: int | Auto | None
    """Workers, each with a GPU or a share of the cores. Default: 1, or torchrun's."""
    ray: str | None
    """Run the workers on Ray: its address, `auto`, or `local` to start one."""
    path: Literal["auto", "plain"] | None
    """auto takes the tuned path wherever a probe proves it; plain runs stock transformers on one
    example at a time."""
    matmul: Literal["auto", "torch", "onednn"] | None
    """The matmul back end. auto takes the one that was timed fastest."""
    pack_tokens: int | Auto | None
    """Most tokens in one forward pass. Default: by the memory plan."""
    narrow_weights: bool | Auto | None
    """Keep frozen weights in their stored type until used. Default: by the memory plan."""
    recompute_layers: int | Auto | None
    """Layers of a full pack to run again going backward. Default: by the memory plan."""
    offload_activations: bool | Auto | None
    """Move recomputed layers' inputs to the host, or to disk. Default: by the memory plan."""
    offload_optimizer: bool | Auto | None
    """Keep the optimizer's state on the host. Default: by the memory plan."""
    stream_layers: int | Auto | None
    """Layers whose frozen weights are fetched for each use. Default: by the memory plan."""
    stream_from: Literal["files", "host"] | Auto | None
    """Where streamed weights wait. Default: by the memory plan."""
    shard: bool | Auto | None
    """Divide the weights among the workers, or give each all. Default: by the memory plan."""
    architecture: Mapping[str, Any] | Auto | None
    """Values of a transformers config, to start from scratch with."""
    phases: Sequence[Mapping[str, Any]] | Auto | None
    """In place of a schedule: a list of `curve`, `steps`, `start` and `end`."""


class PlanKeywords(TrainKeywords, total=False):
    """The keywords of `plan`."""

    output: PathLike | Auto | None
    """The run folder."""


class TeachKeywords(TrainKeywords, total=False):
    """The keywords of `teach`."""

    teacher: PathLike | Auto | None
    """Who writes them: another model, or the URL of an OpenAI-compatible server, which is then sent
    the documents. Default: MODEL itself."""
    teacher_model: str | None
    """That server's model, if it has several."""
    teacher_timeout: float | None
    """Seconds to wait for a reply."""
    subject: str | None
    """What the documents are about. Default: each one's title."""
    wordings: int | Auto | None
    """About how many questions to write for a sentence. Default: 8, and down to 4 for long
    documents."""
    write_only: bool | None
    """Stop before training, to read or edit them."""
    eval_data: Paths | Mapping[str, Paths] | Auto | None
    """Data to measure held-out loss on. `NAME=DATA` also gives its own loss."""


class ResumeKeywords(TypedDict, total=False):
    """The keywords of `resume`."""

    device: Literal["auto", "cpu", "cuda", "mps", "xla"] | None
    """Go on elsewhere than where the run began."""
    devices: int | Auto | None
    """Go on with this many workers."""
    ray: str | None
    """Go on on this Ray cluster, or with `none` on none."""
    memory: str | None
    """Plan again, for this much memory."""
    keep_data: bool | None
    """If the data has changed, go on with it as it was."""


class MeasureKeywords(DataKeywords, TaskKeywords, total=False):
    """The keywords of `Model.evaluate`."""

    questions: Paths | Auto | None
    """Rows of a `question` and a short `answer`, to measure recall on."""


class EvaluateKeywords(MeasureKeywords, DeviceKeywords, total=False):
    """The keywords of `evaluate`."""


class ReplyKeywords(TypedDict, total=False):
    """The keywords of `Model.generate` and `Model.chat`."""

    system: str | None
    """A system prompt."""
    max_new_tokens: int | None
    """Most tokens in a reply."""
    temperature: float | None
    """0 is greedy; above 0 samples."""
    top_p: float | None
    """Sample from the likeliest tokens that add up to this share."""
    seed: int | Auto | None
    """Makes sampling repeatable."""
    raw: bool | None
    """Continue the prompt as text, without the chat template."""


class GenerateKeywords(ReplyKeywords, DeviceKeywords, total=False):
    """The keywords of `generate` and `chat`."""


class ExportKeywords(TypedDict, total=False):
    """The keywords of `export` and `Model.export`."""

    to: Literal["hf", "adapter", "gguf"] | Auto | None
    """A whole model for transformers, the adapter alone for PEFT, or a file for llama.cpp and
    Ollama. Default: gguf if the destination ends in `.gguf`, or else hf."""
    dtype: Literal["auto", "fp32", "bf16", "fp16", "f32", "f16"] | None
    """The type of a whole model's weights. auto keeps the stored type, unless rounding to it would
    lose part of the tune. For GGUF it is fp16."""
    quantize: (
        Literal[
            "q8_0",
            "q6_k",
            "q5_k_m",
            "q5_k_s",
            "q4_k_m",
            "q4_k_s",
            "q4_0",
            "q3_k_l",
            "q3_k_m",
            "q3_k_s",
            "q2_k",
        ]
        | Auto
        | None
    )
    """GGUF's weights in fewer bits. All but q8_0 need `llama-quantize`."""
    check: bool | None
    """Run the export and the trained model on a few prompts, and compare."""
    overwrite: bool | None
    """Replace an earlier export."""
    public: bool | None
    """Let everyone see a repository on the Hub."""
