"""The keywords of the public functions, for editors and type checkers.

Generated from the options models by `python -m scripts.generate`. Do not edit.
"""

import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

Auto = Literal["auto"]
PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class DeviceKeywords(TypedDict, total=False):
    """The keywords of `load`."""

    device: Literal["auto", "cpu", "cuda", "mps", "xla"] | None
    """The kind of device to compute on. `auto` takes CUDA, then MPS, then the CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int16"] | None
    """The dtype to compute in. All but fp32 are mixed precision: trainable weights stay in fp32.
    int16 is for CPUs, and is finer than bf16."""
    memory: str | None
    """The memory budget, as `3GiB`: of each CUDA device, or else of the whole process. Default:
    what is free."""


class DataKeywords(TypedDict, total=False):
    """The keywords of every function that reads data."""

    subset: str | int | None
    """The subset (config) of a Hub dataset, or the sheet of a workbook."""
    split: str | None
    """The split of a dataset to read. Default: train."""
    encoding: str | None
    """The character encoding of text files, as `cp1251` or `shift_jis`. Default: UTF-8, or what the
    file's byte-order mark says."""
    as_is: bool | None
    """Read a file as it is where tunesmith would stop and ask: a workbook's hidden rows and
    columns, a quoted cell that looks like rows, a PDF without its scanned pages."""
    data_root: str | None
    """A folder whose files the data may name, by an image's path or by a link. Default: only the
    data's own folder."""
    max_broken: float | None
    """Stop if more than this fraction of a file's rows is broken, too long or cut."""
    prompt_column: str | int | None
    """The column that holds the prompt, or several, as `title,body`. Default: found by its name."""
    answer_column: str | int | None
    """The column that holds the answer. Default: found by its name."""
    text_column: str | int | None
    """The column that holds plain text, all of which is trained."""
    code: bool | Auto | None
    """Read DATA as source code, with paths as headings. Default: on if a file is code, or a folder
    is mostly code or has a project's manifest."""
    fill_in_middle: float | None
    """The fraction of code that is rearranged for fill-in-the-middle (FIM), if the tokenizer has
    FIM tokens."""
    keep_secrets: bool | None
    """Train the keys and passwords that are found, and do not remove them."""
    fix_text: bool | None
    """Repair mojibake, such as `cafÃ©`."""
    max_length: int | Auto | None
    """The maximum sequence length, in tokens. Longer chats are truncated and longer documents are
    split. Default: 2048, or more if the chats need it, within the model's context length."""
    system: str | None
    """A system prompt for each chat that has none."""
    chat_template: PathLike | Auto | None
    """The chat template: a Jinja file, or `builtin`, which supports tools, system turns and
    reasoning, or `plain`, `chatml`, `thinking` or `own`. Default: the model's own."""
    template_date: str | datetime.date | None
    """The date for a chat template that writes one, as 2026-01-31. Default: the day on which this
    data was first read."""
    train_on_prompt: bool | None
    """Compute the loss on prompts too. Without it, they are masked and only answers are trained."""
    keep_special_tokens: bool | None
    """Tokenise special tokens that are spelled out in `text` rows as special tokens, and not as
    plain text."""
    max_image_size: int | Auto | None
    """Cap the resolution of images: their longer side, in pixels, or for Qwen and Gemma 4 the side
    of a square of the same area. Default: the model's own."""
    fetch_images: bool | None
    """Download the images that rows name by a URL."""
    objective: Literal["auto", "sft", "dpo", "orpo", "simpo", "kto", "distill", "grpo"] | None
    """The loss, which also says how rows are read. `auto` takes dpo for pairs, kto for answers
    labelled true or false, grpo with a `reward`, distill with a `teacher`, and otherwise sft."""


class TaskKeywords(TypedDict, total=False):
    """The keywords of every function that runs benchmarks."""

    tasks: str | Sequence[str] | None
    """The lm-eval tasks or groups to score, as `winogrande`. `NAME=FILE` takes a task's rows from a
    file, and `none` overrides a config file's tasks."""
    few_shot: int | Auto | None
    """The number of few-shot examples before each item of a task. Default: the task's own."""
    task_limit: int | Auto | None
    """Score only this many items of each task."""
    task_folder: PathLike | Auto | None
    """A folder with the YAML files of your own lm-eval tasks."""
    run_code: bool | None
    """Allow tasks that run code written by the model on this machine, with no sandbox."""


class PrepareKeywords(DataKeywords, total=False):
    """The keywords of `inspect` and `prepare`."""

    tokenizer: PathLike | Auto | None
    """For pre-training from scratch: use this other model's tokenizer. Default: MODEL's own."""
    vocab_size: int | Auto | None
    """For pre-training from scratch: train a byte-level BPE tokenizer of this size on the data."""


class TrainKeywords(PrepareKeywords, TaskKeywords, DeviceKeywords, total=False):
    """The keywords of `train`."""

    revision: str | None
    """The base model's branch, tag or commit on the Hub."""
    initial_adapter: PathLike | Auto | None
    """The adapter to train further. Naming it as `model` sets this, and makes its base the
    `model`."""
    architecture: Mapping[str, Any] | Auto | None
    """The values of a transformers config, for a model to pre-train from scratch."""
    from_scratch: bool | None
    """Pre-train from random weights, taking only MODEL's architecture and tokenizer. It implies
    `--method full`."""
    method: Literal["lora", "qlora", "full"] | None
    """Which weights train: a LoRA adapter, or all of them (full fine-tuning). `qlora` is accepted
    too, for LoRA with `--quantize nf4`."""
    quantize: Literal["nf4", "int8"] | Auto | None
    """Quantise the frozen weights, which changes the result. `nf4` holds them in 4 bits to save
    memory (QLoRA), and `int8` multiplies in 8 bits for speed."""
    add_tokens: Sequence[str] | Auto | None
    """Tokens to add to the tokenizer. Their embeddings train, with LoRA too."""
    train_vision: bool | None
    """Also train the vision tower and its projector, by LoRA or in full as `method` says. Without
    it they are frozen, and run only once for each image."""
    weights: Sequence[float] | Auto | None
    """Mixing weights, one for each DATA, as `3 1`: each source's share of an epoch's examples.
    Smaller sources repeat to fill theirs. Default: each example once."""
    shuffle: bool | None
    """Shuffle the examples anew in each epoch."""
    stream: bool | None
    """Stream DATA while training, rather than tokenising all of it first. It needs `max_steps`."""
    rank: int | None
    """The LoRA rank, r."""
    alpha: float | None
    """The LoRA alpha: the update is scaled by alpha / rank."""
    dropout: float | None
    """The dropout probability on LoRA's input."""
    target_modules: str | Sequence[str] | None
    """The layers that LoRA adapts, as `q_proj,v_proj`, or `experts` for a mixture's experts.
    Default: all linear layers and experts, but no router."""
    dora: bool | None
    """Use DoRA: LoRA with a trained length for each row."""
    rslora: bool | None
    """Use rank-stabilised LoRA: scale the update by alpha / sqrt(rank)."""
    train_embeddings: bool | None
    """With LoRA, train the whole of the embeddings and the LM head too."""
    reward: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    """For GRPO, what scores a reply: a built-in metric, as `final_number`, or `FILE.py:FUNCTION`
    with TRL's signature. Several are added up."""
    max_new_tokens: int | Auto | None
    """The maximum number of tokens in a reply that is rewarded, or that a teacher writes. Default:
    256, or for a teacher 512."""
    reward_timeout: float | None
    """Seconds to wait for a reward function to score one batch of replies."""
    check_reward: bool | None
    """Stop before a run if its reward functions pay more for an empty reply than for the data's
    right answers."""
    teacher: PathLike | Auto | None
    """The model to distil from, or the URL of an OpenAI-compatible server, which is then sent the
    prompts."""
    teacher_model: str | None
    """The model to ask the teacher's server for, if it has several."""
    teacher_timeout: float | None
    """Seconds to wait while the teacher's server is silent."""
    teacher_concurrency: int | None
    """How many requests the teacher's server is sent at once."""
    teacher_extra_body: Mapping[str, Any] | str | None
    """More fields for each request to the teacher's server, as a JSON object such as
    `{"reasoning_effort": "low"}`. A field that is null is left out."""
    preserve: float | Auto | None
    """How strongly to hold the model to how it chatted before: the weight of a KL divergence on
    built-in ordinary chats. 0 is off. Default: 1 for a chat model, or 3 with DPO, SimPO and KTO,
    but 0 for a narrow task such as labels or JSON."""
    beta: float | Auto | None
    """The objective's own beta. Default: 0.1 for DPO, KTO and ORPO, 2 for SimPO, and 0 for GRPO,
    where it weighs a KL penalty."""
    simpo_gamma: float | None
    """SimPO's target margin between the two answers' rewards."""
    generations: int | None
    """For GRPO, the number of replies sampled for each prompt."""
    temperature: float | None
    """The temperature that GRPO samples at, or that distillation softens both models' predictions
    by."""
    top_logits: int | None
    """For distillation, how many of the teacher's likeliest tokens to store for each trained token.
    The others count as one."""
    teacher_writes: bool | None
    """Have the teacher write the answers, and train on those as text. Default: on for a server, and
    for rows that have only prompts."""
    epochs: float | Auto | None
    """The number of passes over the data, which may be a fraction. Default: 1 to 40, more for less
    data and for labels."""
    max_steps: int | Auto | None
    """Train for this many optimizer steps. It overrides `epochs` and `max_tokens`."""
    max_tokens: float | Auto | None
    """Train on this many tokens. It overrides `epochs`. Default from scratch: 20 for each
    parameter, in at most 4 epochs."""
    batch_size: int | Auto | None
    """The global batch size: examples in one optimizer step over all devices. A pair is one
    example, and so is a prompt with its sampled replies, or from scratch a block of `max_length`
    tokens. Gradient accumulation is automatic. Default: by the amount of data."""
    per_device_batch_size: int | Auto | None
    """The examples in one optimizer step on each device, so that `batch_size` is this times
    `devices`."""
    optimizer: Literal["adamw", "adamw8bit"] | None
    """The optimizer. `adamw8bit` holds AdamW's state in 8 bits, which changes the result."""
    learning_rate: float | Auto | None
    """The peak learning rate. Default: 2e-4 for LoRA and 2e-5 for full fine-tuning at hidden size
    4096, higher for narrower models, and lower for preferences and rewards."""
    final_learning_rate: float | None
    """The learning rate that the schedule decays towards."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] | Auto | None
    """The learning rate schedule after warm-up. `wsd` (warmup-stable-decay) holds the peak and then
    decays linearly. Default: cosine, or from scratch wsd."""
    warmup: float | None
    """The number of warm-up steps, or if below 1, their fraction of the run."""
    decay: float | None
    """The number of decay steps of the `wsd` schedule, or if below 1, their fraction of the run."""
    phases: Sequence[Mapping[str, Any]] | Auto | None
    """A learning rate schedule spelled out, as a list of phases that each have `curve`, `steps`,
    `start` and `end`."""
    weight_decay: float | Auto | None
    """AdamW's weight decay, which applies to matrices only. Default: 0, or from scratch 0.1."""
    betas: Sequence[float] | Auto | None
    """AdamW's beta1 and beta2. Default: 0.9 and 0.999, or from scratch 0.9 and 0.95."""
    epsilon: float | None
    """AdamW's epsilon."""
    max_grad_norm: float | None
    """Clip the gradient's global norm to this; 0 turns clipping off."""
    metric: str | Callable[..., float] | None
    """What to judge by: `exact_match`, `macro_f1`, `json_valid`, `field_f1`, `tool_name`,
    `tool_call`, `final_number`, `fact_recall`, `edit_similarity`, `loss`, or `FILE.py:FUNCTION`.
    Default: by the data."""
    samples: int | Auto | None
    """The number of rows that the model answers; 0 measures only the loss. Default in training: the
    held-out rows, or as many as are cheap, and 4 of free text. Elsewhere: every row."""
    questions: Paths | Auto | None
    """Files whose rows have a `question` and a short `answer`, to measure recall of facts on."""
    eval_split: str | None
    """The dataset split to measure held-out loss on: of `eval_data` if that is given, or else of
    DATA."""
    eval_fraction: float | Auto | None
    """The fraction of the data to hold out for validation when there is no `eval_data`; 0 holds
    nothing out. Default: 5 to 10%, up to 200 examples, and for labels up to five of each class. Of
    chats it is at least 8, or else none."""
    stratify: bool | Auto | None
    """Hold out rows of every class, where each distinct answer is a class. Default: on if the
    answers are labels."""
    eval_every: int | Auto | None
    """Evaluate every this many steps; 0 evaluates only before and after training. Default: up to 10
    times in a run."""
    eval_batches: int | Auto | None
    """Evaluate on at most this many batches of each held-out set."""
    other_questions: Paths | Auto | None
    """Files of questions and answers about other subjects. An answer that turns up in a reply is
    counted as a leak."""
    passages: Sequence[str] | Auto | None
    """Files with rows of `text`. Before training, each of `questions` is also asked with the
    passage that suits it best, which shows what retrieval would score."""
    keep: Literal["best", "last"] | Auto | None
    """Which weights become the result. `best` takes an earlier step's if the held-out rows show
    that the last is worse. Default: best, or from scratch last."""
    patience: int | Auto | None
    """Early stopping: end the run after this many evaluations with no gain."""
    seed: int | None
    """The random seed for the held-out split, the order of the examples and new weights."""
    checkpoint_every: int | Auto | None
    """Save a checkpoint every this many steps; 0 saves one only when the run is stopped. Default:
    every two minutes, or less often if saving is slow."""
    keep_checkpoints: int | None
    """How many of the newest checkpoints to keep."""
    report_to: str | Sequence[str] | None
    """The trackers that get the config, the metrics and the verdict: `wandb`, `mlflow` or
    `trackio`. TensorBoard's files are always written."""
    project: str | None
    """The trackers' project, or MLflow's experiment. Default: $WANDB_PROJECT or
    $MLFLOW_EXPERIMENT_NAME, or else `tunesmith`."""
    callbacks: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    """Functions, as `FILE.py:FUNCTION`, that get each step's record with its evaluation. One that
    returns True ends the run there, with a result."""
    devices: int | Auto | None
    """The number of data-parallel workers (DDP or FSDP), each with a GPU or a share of the cores.
    Default: 1, or torchrun's world size."""
    ray: str | None
    """Run the workers on a Ray cluster: its address, `auto`, or `local` to start one."""
    path: Literal["auto", "plain"] | None
    """The forward pass. `auto` uses sample packing and fused kernels once they have been checked
    against transformers; `plain` runs stock transformers on one example at a time."""
    matmul: Literal["auto", "torch", "onednn", "native"] | None
    """The matmul backend. `native` is tunesmith's own, for CPUs. `auto` takes the one that was
    timed fastest."""
    pack_tokens: int | Auto | None
    """Sample packing: the maximum number of tokens in one micro-batch."""
    narrow_weights: bool | Auto | None
    """Keep frozen weights in their stored 16-bit dtype, and upcast them at each use."""
    recompute_layers: int | Auto | None
    """Gradient checkpointing: how many layers recompute their activations in the backward pass.
    Default: as few as fit."""
    offload_activations: bool | Auto | None
    """Activation offloading: move the inputs of checkpointed layers to host memory or disk."""
    offload_optimizer: bool | Auto | None
    """Optimizer offloading: keep the optimizer's state in host memory."""
    stream_layers: int | Auto | None
    """Weight offloading: how many layers fetch their frozen weights for each use. They also use
    gradient checkpointing."""
    stream_from: Literal["files", "host"] | Auto | None
    """Where streamed layers' weights are kept: in the model's files, or in host memory."""
    shard: bool | Auto | None
    """Shard the weights, gradients and optimizer state over the workers (FSDP), rather than
    replicating them (DDP)."""


class PlanKeywords(TrainKeywords, total=False):
    """The keywords of `plan`."""

    output: PathLike | Auto | None
    """The run folder."""


class TeachKeywords(PrepareKeywords, TaskKeywords, DeviceKeywords, total=False):
    """The keywords of `teach`."""

    revision: str | None
    """The base model's branch, tag or commit on the Hub."""
    initial_adapter: PathLike | Auto | None
    """The adapter to train further. Naming it as `model` sets this, and makes its base the
    `model`."""
    architecture: Mapping[str, Any] | Auto | None
    """The values of a transformers config, for a model to pre-train from scratch."""
    from_scratch: bool | None
    """Pre-train from random weights, taking only MODEL's architecture and tokenizer. It implies
    `--method full`."""
    method: Literal["lora", "qlora", "full"] | None
    """Which weights train: a LoRA adapter, or all of them (full fine-tuning). `qlora` is accepted
    too, for LoRA with `--quantize nf4`."""
    quantize: Literal["nf4", "int8"] | Auto | None
    """Quantise the frozen weights, which changes the result. `nf4` holds them in 4 bits to save
    memory (QLoRA), and `int8` multiplies in 8 bits for speed."""
    add_tokens: Sequence[str] | Auto | None
    """Tokens to add to the tokenizer. Their embeddings train, with LoRA too."""
    train_vision: bool | None
    """Also train the vision tower and its projector, by LoRA or in full as `method` says. Without
    it they are frozen, and run only once for each image."""
    weights: Sequence[float] | Auto | None
    """Mixing weights, one for each DATA, as `3 1`: each source's share of an epoch's examples.
    Smaller sources repeat to fill theirs. Default: each example once."""
    shuffle: bool | None
    """Shuffle the examples anew in each epoch."""
    stream: bool | None
    """Stream DATA while training, rather than tokenising all of it first. It needs `max_steps`."""
    rank: int | None
    """The LoRA rank, r."""
    alpha: float | None
    """The LoRA alpha: the update is scaled by alpha / rank."""
    dropout: float | None
    """The dropout probability on LoRA's input."""
    target_modules: str | Sequence[str] | None
    """The layers that LoRA adapts, as `q_proj,v_proj`, or `experts` for a mixture's experts.
    Default: all linear layers and experts, but no router."""
    dora: bool | None
    """Use DoRA: LoRA with a trained length for each row."""
    rslora: bool | None
    """Use rank-stabilised LoRA: scale the update by alpha / sqrt(rank)."""
    train_embeddings: bool | None
    """With LoRA, train the whole of the embeddings and the LM head too."""
    reward: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    """For GRPO, what scores a reply: a built-in metric, as `final_number`, or `FILE.py:FUNCTION`
    with TRL's signature. Several are added up."""
    max_new_tokens: int | Auto | None
    """The maximum number of tokens in a reply that is rewarded, or that a teacher writes. Default:
    256, or for a teacher 512."""
    reward_timeout: float | None
    """Seconds to wait for a reward function to score one batch of replies."""
    check_reward: bool | None
    """Stop before a run if its reward functions pay more for an empty reply than for the data's
    right answers."""
    teacher: PathLike | Auto | None
    """The model that writes the lessons, or the URL of an OpenAI-compatible server, which is then
    sent the documents. Default: MODEL itself."""
    teacher_model: str | None
    """The model to ask the teacher's server for, if it has several."""
    teacher_timeout: float | None
    """Seconds to wait while the teacher's server is silent."""
    teacher_concurrency: int | None
    """How many requests the teacher's server is sent at once."""
    teacher_extra_body: Mapping[str, Any] | str | None
    """More fields for each request to the teacher's server, as a JSON object such as
    `{"reasoning_effort": "low"}`. A field that is null is left out."""
    preserve: float | Auto | None
    """How strongly to hold the model to how it chatted before: the weight of a KL divergence on
    built-in ordinary chats. 0 is off. Default: 1 for a chat model, or 3 with DPO, SimPO and KTO,
    but 0 for a narrow task such as labels or JSON."""
    beta: float | Auto | None
    """The objective's own beta. Default: 0.1 for DPO, KTO and ORPO, 2 for SimPO, and 0 for GRPO,
    where it weighs a KL penalty."""
    simpo_gamma: float | None
    """SimPO's target margin between the two answers' rewards."""
    generations: int | None
    """For GRPO, the number of replies sampled for each prompt."""
    temperature: float | None
    """The temperature that GRPO samples at, or that distillation softens both models' predictions
    by."""
    top_logits: int | None
    """For distillation, how many of the teacher's likeliest tokens to store for each trained token.
    The others count as one."""
    teacher_writes: bool | None
    """Have the teacher write the answers, and train on those as text. Default: on for a server, and
    for rows that have only prompts."""
    epochs: float | Auto | None
    """The number of passes over the data, which may be a fraction. Default: 1 to 40, more for less
    data and for labels."""
    max_steps: int | Auto | None
    """Train for this many optimizer steps. It overrides `epochs` and `max_tokens`."""
    max_tokens: float | Auto | None
    """Train on this many tokens. It overrides `epochs`. Default from scratch: 20 for each
    parameter, in at most 4 epochs."""
    batch_size: int | Auto | None
    """The global batch size: examples in one optimizer step over all devices. A pair is one
    example, and so is a prompt with its sampled replies, or from scratch a block of `max_length`
    tokens. Gradient accumulation is automatic. Default: by the amount of data."""
    per_device_batch_size: int | Auto | None
    """The examples in one optimizer step on each device, so that `batch_size` is this times
    `devices`."""
    optimizer: Literal["adamw", "adamw8bit"] | None
    """The optimizer. `adamw8bit` holds AdamW's state in 8 bits, which changes the result."""
    learning_rate: float | Auto | None
    """The peak learning rate. Default: 2e-4 for LoRA and 2e-5 for full fine-tuning at hidden size
    4096, higher for narrower models, and lower for preferences and rewards."""
    final_learning_rate: float | None
    """The learning rate that the schedule decays towards."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] | Auto | None
    """The learning rate schedule after warm-up. `wsd` (warmup-stable-decay) holds the peak and then
    decays linearly. Default: cosine, or from scratch wsd."""
    warmup: float | None
    """The number of warm-up steps, or if below 1, their fraction of the run."""
    decay: float | None
    """The number of decay steps of the `wsd` schedule, or if below 1, their fraction of the run."""
    phases: Sequence[Mapping[str, Any]] | Auto | None
    """A learning rate schedule spelled out, as a list of phases that each have `curve`, `steps`,
    `start` and `end`."""
    weight_decay: float | Auto | None
    """AdamW's weight decay, which applies to matrices only. Default: 0, or from scratch 0.1."""
    betas: Sequence[float] | Auto | None
    """AdamW's beta1 and beta2. Default: 0.9 and 0.999, or from scratch 0.9 and 0.95."""
    epsilon: float | None
    """AdamW's epsilon."""
    max_grad_norm: float | None
    """Clip the gradient's global norm to this; 0 turns clipping off."""
    metric: str | Callable[..., float] | None
    """What to judge by: `exact_match`, `macro_f1`, `json_valid`, `field_f1`, `tool_name`,
    `tool_call`, `final_number`, `fact_recall`, `edit_similarity`, `loss`, or `FILE.py:FUNCTION`.
    Default: by the data."""
    samples: int | Auto | None
    """The number of rows that the model answers; 0 measures only the loss. Default in training: the
    held-out rows, or as many as are cheap, and 4 of free text. Elsewhere: every row."""
    questions: Paths | Auto | None
    """Files whose rows have a `question` and a short `answer`, to measure recall of facts on."""
    eval_data: Paths | Mapping[str, Paths] | Auto | None
    """Validation data, to measure held-out loss on. `NAME=DATA` also reports that set's own
    loss."""
    eval_split: str | None
    """The dataset split to measure held-out loss on: of `eval_data` if that is given, or else of
    DATA."""
    eval_fraction: float | Auto | None
    """The fraction of the data to hold out for validation when there is no `eval_data`; 0 holds
    nothing out. Default: 5 to 10%, up to 200 examples, and for labels up to five of each class. Of
    chats it is at least 8, or else none."""
    stratify: bool | Auto | None
    """Hold out rows of every class, where each distinct answer is a class. Default: on if the
    answers are labels."""
    eval_every: int | Auto | None
    """Evaluate every this many steps; 0 evaluates only before and after training. Default: up to 10
    times in a run."""
    eval_batches: int | Auto | None
    """Evaluate on at most this many batches of each held-out set."""
    other_questions: Paths | Auto | None
    """Files of questions and answers about other subjects. An answer that turns up in a reply is
    counted as a leak."""
    passages: Sequence[str] | Auto | None
    """Files with rows of `text`. Before training, each of `questions` is also asked with the
    passage that suits it best, which shows what retrieval would score."""
    keep: Literal["best", "last"] | Auto | None
    """Which weights become the result. `best` takes an earlier step's if the held-out rows show
    that the last is worse. Default: best, or from scratch last."""
    patience: int | Auto | None
    """Early stopping: end the run after this many evaluations with no gain."""
    seed: int | None
    """The random seed for the held-out split, the order of the examples and new weights."""
    checkpoint_every: int | Auto | None
    """Save a checkpoint every this many steps; 0 saves one only when the run is stopped. Default:
    every two minutes, or less often if saving is slow."""
    keep_checkpoints: int | None
    """How many of the newest checkpoints to keep."""
    report_to: str | Sequence[str] | None
    """The trackers that get the config, the metrics and the verdict: `wandb`, `mlflow` or
    `trackio`. TensorBoard's files are always written."""
    project: str | None
    """The trackers' project, or MLflow's experiment. Default: $WANDB_PROJECT or
    $MLFLOW_EXPERIMENT_NAME, or else `tunesmith`."""
    callbacks: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    """Functions, as `FILE.py:FUNCTION`, that get each step's record with its evaluation. One that
    returns True ends the run there, with a result."""
    devices: int | Auto | None
    """The number of data-parallel workers (DDP or FSDP), each with a GPU or a share of the cores.
    Default: 1, or torchrun's world size."""
    ray: str | None
    """Run the workers on a Ray cluster: its address, `auto`, or `local` to start one."""
    path: Literal["auto", "plain"] | None
    """The forward pass. `auto` uses sample packing and fused kernels once they have been checked
    against transformers; `plain` runs stock transformers on one example at a time."""
    matmul: Literal["auto", "torch", "onednn", "native"] | None
    """The matmul backend. `native` is tunesmith's own, for CPUs. `auto` takes the one that was
    timed fastest."""
    pack_tokens: int | Auto | None
    """Sample packing: the maximum number of tokens in one micro-batch."""
    narrow_weights: bool | Auto | None
    """Keep frozen weights in their stored 16-bit dtype, and upcast them at each use."""
    recompute_layers: int | Auto | None
    """Gradient checkpointing: how many layers recompute their activations in the backward pass.
    Default: as few as fit."""
    offload_activations: bool | Auto | None
    """Activation offloading: move the inputs of checkpointed layers to host memory or disk."""
    offload_optimizer: bool | Auto | None
    """Optimizer offloading: keep the optimizer's state in host memory."""
    stream_layers: int | Auto | None
    """Weight offloading: how many layers fetch their frozen weights for each use. They also use
    gradient checkpointing."""
    stream_from: Literal["files", "host"] | Auto | None
    """Where streamed layers' weights are kept: in the model's files, or in host memory."""
    shard: bool | Auto | None
    """Shard the weights, gradients and optimizer state over the workers (FSDP), rather than
    replicating them (DDP)."""
    subject: str | None
    """What the documents are about. Default: each one's title."""
    wordings: int | Auto | None
    """About how many questions to write for a sentence. Default: 12, and down to 6 for long
    documents."""
    unknown_reply: str | None
    """What the model learns to say to a question that the documents do not answer. With an empty
    text, it is not taught to decline."""
    write_only: bool | None
    """Write the lessons and stop before training, so that you can read or edit them."""


class ResumeKeywords(TypedDict, total=False):
    """The keywords of `resume`."""

    epochs: float | Auto | None
    """Change the run's length to this many epochs in all. It may be any point that the run has not
    passed."""
    max_steps: int | Auto | None
    """Change the run's length to this many steps in all. It may be any step that the run has not
    passed."""
    device: Literal["auto", "cpu", "cuda", "mps", "xla"] | None
    """Resume on this kind of device. Default: the run's own."""
    devices: int | Auto | None
    """Resume with this many workers. Default: as many as before."""
    ray: str | None
    """Resume on the Ray cluster at this address, or with `none` on this machine."""
    memory: str | None
    """Plan the memory options again, for this budget, as `3GiB`."""
    reward_timeout: float | Auto | None
    """Wait this many seconds for a reward function from now on."""
    max_broken: float | Auto | None
    """For a stream: the fraction of rows that may be broken, too long or cut."""
    keep_data: bool | None
    """If the data has changed, resume with the tokens that the run stored."""


class MeasureKeywords(DataKeywords, TaskKeywords, total=False):
    """The keywords of `Model.evaluate`."""

    questions: Paths | Auto | None
    """Files whose rows have a `question` and a short `answer`, to measure recall of facts on."""
    metric: str | Callable[..., float] | None
    """What to judge by: `exact_match`, `macro_f1`, `json_valid`, `field_f1`, `tool_name`,
    `tool_call`, `final_number`, `fact_recall`, `edit_similarity`, `loss`, or `FILE.py:FUNCTION`.
    Default: by the data."""
    samples: int | Auto | None
    """The number of rows that the model answers; 0 measures only the loss. Default in training: the
    held-out rows, or as many as are cheap, and 4 of free text. Elsewhere: every row."""
    reward: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    """For GRPO, what scores a reply: a built-in metric, as `final_number`, or `FILE.py:FUNCTION`
    with TRL's signature. Several are added up."""
    max_new_tokens: int | Auto | None
    """The maximum number of tokens in a reply that is rewarded, or that a teacher writes. Default:
    256, or for a teacher 512."""
    reward_timeout: float | None
    """Seconds to wait for a reward function to score one batch of replies."""
    check_reward: bool | None
    """Stop before a run if its reward functions pay more for an empty reply than for the data's
    right answers."""


class EvaluateKeywords(MeasureKeywords, DeviceKeywords, total=False):
    """The keywords of `evaluate`."""


class CompareKeywords(DataKeywords, DeviceKeywords, total=False):
    """The keywords of `compare`."""

    metric: str | Callable[..., float] | None
    """What to judge by: `exact_match`, `macro_f1`, `json_valid`, `field_f1`, `tool_name`,
    `tool_call`, `final_number`, `fact_recall`, `edit_similarity`, `loss`, or `FILE.py:FUNCTION`.
    Default: by the data."""
    samples: int | Auto | None
    """The number of rows that the model answers; 0 measures only the loss. Default in training: the
    held-out rows, or as many as are cheap, and 4 of free text. Elsewhere: every row."""
    reward: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    """For GRPO, what scores a reply: a built-in metric, as `final_number`, or `FILE.py:FUNCTION`
    with TRL's signature. Several are added up."""
    max_new_tokens: int | Auto | None
    """The maximum number of tokens in a reply that is rewarded, or that a teacher writes. Default:
    256, or for a teacher 512."""
    reward_timeout: float | None
    """Seconds to wait for a reward function to score one batch of replies."""
    check_reward: bool | None
    """Stop before a run if its reward functions pay more for an empty reply than for the data's
    right answers."""
    trained_rows: bool | None
    """Also score rows that a model was trained on, which flatter it."""


class ReplyKeywords(TypedDict, total=False):
    """The keywords of `Model.generate` and `Model.chat`."""

    system: str | None
    """The system prompt. Default: the one that a run was trained with."""
    max_new_tokens: int | None
    """The maximum number of tokens in a reply."""
    temperature: float | None
    """The sampling temperature. 0, or anything below 1e-6, is greedy decoding."""
    top_p: float | None
    """Nucleus sampling: sample from the likeliest tokens whose probabilities add up to this."""
    seed: int | Auto | None
    """The random seed, which makes sampling repeatable."""
    raw: bool | None
    """Continue the prompt as plain text, without the chat template."""
    fetch_images: bool | None
    """Download the images that are named by a URL."""


class GenerateKeywords(ReplyKeywords, DeviceKeywords, total=False):
    """The keywords of `generate` and `chat`."""


class RowKeywords(ReplyKeywords, total=False):
    """The keywords of `Model.predict`."""

    subset: str | int | None
    """The subset (config) of a Hub dataset, or the sheet of a workbook."""
    split: str | None
    """The split of a dataset to read. Default: train."""
    encoding: str | None
    """The character encoding of text files, as `cp1251` or `shift_jis`. Default: UTF-8, or what the
    file's byte-order mark says."""
    as_is: bool | None
    """Read a file as it is where tunesmith would stop and ask: a workbook's hidden rows and
    columns, a quoted cell that looks like rows, a PDF without its scanned pages."""
    data_root: str | None
    """A folder whose files the data may name, by an image's path or by a link. Default: only the
    data's own folder."""
    max_broken: float | None
    """Stop if more than this fraction of a file's rows is broken, too long or cut."""
    prompt_column: str | int | None
    """The column that holds the prompt, or several, as `title,body`. Default: the run's own, or
    else found by its name."""
    known_labels: bool | None
    """Keep each reply to the labels that the run was trained on, and add its probability."""
    labels: Sequence[str] | Auto | None
    """Keep each reply to these labels, and add its probability."""
    overwrite: bool | None
    """Replace the output, and any unfinished predictions with other options."""


class PredictKeywords(RowKeywords, DeviceKeywords, total=False):
    """The keywords of `predict`."""


class ServeKeywords(DeviceKeywords, total=False):
    """The keywords of `serve`."""

    port: int | None
    """The port; 0 takes any that is free."""
    host: str | None
    """The address to listen on. Any but this machine's loopback needs `api_key`."""
    api_key: str | None
    """The key that clients must send. Default: $TUNESMITH_API_KEY, or none."""
    base: bool | None
    """Also serve the model that each TARGET was tuned from."""
    max_length: int | Auto | None
    """The most tokens in a prompt and its reply together. Default: 4096, or the model's context
    length if that is shorter."""
    max_batch: int | None
    """The most replies that one base model writes at once, if memory allows."""
    max_queue: int | None
    """The most replies that may wait. Requests beyond that get a 429."""


class ExportKeywords(TypedDict, total=False):
    """The keywords of `export` and `Model.export`."""

    to: Literal["hf", "adapter", "gguf"] | Auto | None
    """The format: `hf` is a merged model for transformers, `adapter` the LoRA adapter alone for
    PEFT, and `gguf` a file for llama.cpp and Ollama. Default: gguf if the destination ends in
    `.gguf`, or else hf."""
    dtype: Literal["auto", "fp32", "bf16", "fp16", "f32", "f16"] | None
    """The dtype of the exported weights. `auto` keeps the stored dtype, unless rounding to it would
    lose part of the fine-tune; for GGUF it is fp16."""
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
    """Quantise a GGUF file's weights. All types but q8_0 need `llama-quantize`."""
    check: bool | None
    """Compare the export's outputs with the trained model's on a few prompts."""
    overwrite: bool | None
    """Replace an earlier export."""
    public: bool | None
    """Allow a public repository on the Hub. Without it, a new one is private."""
    system: str | None
    """The system prompt that the export uses when a chat has none. Default: the one that the run
    was trained with."""
    allow_failed: bool | None
    """Upload a run whose verdict says that training failed."""
