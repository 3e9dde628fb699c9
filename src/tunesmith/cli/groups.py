"""The sections of `--help` and of the options reference, and the order of the options in each."""

COMMON = "Common options"
OTHER = "Other options"

_SECTIONS = {
    "LoRA and QLoRA": "method rank alpha dropout target_modules dora rslora train_embeddings",
    "Preferences and rewards": (
        "objective preserve beta simpo_gamma reward reward_timeout generations max_new_tokens "
        "temperature check_reward"
    ),
    "Teacher": (
        "teacher teacher_writes top_logits teacher_model teacher_timeout teacher_extra_body "
        "teacher_concurrency subject wordings unknown_reply write_only"
    ),
    "Length of the run and batch size": (
        "epochs max_steps max_tokens batch_size per_device_batch_size seed"
    ),
    "Optimizer and learning rate": (
        "learning_rate schedule warmup decay final_learning_rate phases optimizer weight_decay "
        "betas epsilon max_grad_norm"
    ),
    "Reading the data": (
        "prompt_column answer_column text_column subset split encoding max_broken fix_text "
        "as_is keep_secrets data_root code fill_in_middle weights shuffle stream"
    ),
    "Chat template and tokens": (
        "max_length system chat_template template_date train_on_prompt keep_special_tokens "
        "add_tokens"
    ),
    "Images": "max_image_size train_vision fetch_images",
    "Evaluation": (
        "metric eval_data eval_split eval_fraction stratify eval_every eval_batches samples "
        "questions other_questions passages"
    ),
    "Benchmarks (lm-eval)": "tasks few_shot task_limit task_folder run_code",
    "Checkpoints": "keep patience checkpoint_every keep_checkpoints",
    "Trackers and callbacks": "report_to project callbacks",
    "Base model and pre-training": "revision from_scratch architecture tokenizer vocab_size",
    "Devices and mixed precision": "device devices precision memory ray",
    "Memory and speed (automatic; they change the result only by rounding)": (
        "pack_tokens recompute_layers offload_activations offload_optimizer stream_layers "
        "stream_from narrow_weights shard path matmul"
    ),
}

_COMMON_TO_TRAINING = (
    "method quantize epochs learning_rate batch_size max_length rank eval_data "
    "prompt_column answer_column"
)
_COMMON_TO_READING = "prompt_column answer_column text_column max_length system"
_COMMON_TO_REPLYING = "system max_new_tokens temperature top_p seed raw"
_COMMON = {
    "train": _COMMON_TO_TRAINING,
    "plan": "method quantize max_length batch_size rank memory devices",
    "teach": "teacher subject questions write_only method quantize epochs learning_rate",
    "resume": "epochs max_steps device devices memory ray keep_data",
    "inspect": _COMMON_TO_READING,
    "prepare": _COMMON_TO_READING,
    "compare": "metric samples prompt_column answer_column trained_rows",
    "evaluate": "metric questions tasks prompt_column answer_column",
    "generate": _COMMON_TO_REPLYING,
    "chat": _COMMON_TO_REPLYING,
    "predict": f"prompt_column known_labels labels overwrite {_COMMON_TO_REPLYING}",
    "serve": "port host api_key base max_length max_batch max_queue",
    "export": "to quantize dtype system check overwrite public allow_failed",
}

TITLES = [COMMON, *_SECTIONS, OTHER]


def sections(command: str, options: list[str]) -> dict[str, list[str]]:
    """A command's options under their sections' titles, starting with those most people need."""
    left, found = list(options), {}
    for title, names in ({COMMON: _COMMON[command]} | _SECTIONS).items():
        found[title] = [name for name in names.split() if name in left]
        left = [name for name in left if name not in found[title]]
    return {title: names for title, names in (found | {OTHER: left}).items() if names}
