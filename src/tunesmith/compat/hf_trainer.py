"""What Axolotl and LLaMA-Factory have in common: the settings of transformers' Trainer and PEFT."""

from collections.abc import Sequence

from tunesmith.compat.keys import Changes, Section, Stops, Values
from tunesmith.errors import ConfigError

TRACKERS = ("wandb", "mlflow", "trackio")
REASONS = {
    r"(disable_)?gradient_checkpointing.*|activation_offloading|use_unsloth.*|low_cpu_mem_usage": (
        "the memory plan turns on as little as fits"
    ),
    r"deepspeed|fsdp.*|ddp.*|device_map|(use_)?ray.*|\w+_parallel_\w+|dp_\w+_size": (
        "the batch size is for each device; add --devices N, and the plan picks DDP or FSDP"
    ),
    r"(fl(ash|ex)|sdp|xformers)_?att.*|attn_implementation|.*liger.*|torch_compile.*|tf32": (
        "kernels are chosen for the device"
    ),
    r"logging_.*|plot_loss|use_tensorboard|debug": "every step is logged, and drawn in report.html",
    r".*_num_workers|dataloader_.*|dataset_(num_proc|processes|prepared_path)|overwrite_cache"
    r"|tokenized_path|preprocessing_.*|remove_unused_columns|skip_prepare_dataset": (
        "data is tokenised in parallel, and cached"
    ),
    r"(per_device_)?eval_batch_size|eval_sample_packing|pad_to_sequence_len": (
        "examples are packed as memory allows, and never padded"
    ),
    r"saves_per_epoch|save_(strategy|steps|only_model|safetensors|first_step)": (
        "a checkpoint is saved every two minutes; see checkpoint_every"
    ),
    r"evals_per_epoch|eval(uation)?_(strategy|steps)|do_eval|eval_(table|max_new|causal).*"
    r"|do_causal_lm_eval": "held-out rows are evaluated up to ten times; see eval_every",
    r"(use_)?(swanlab|comet|otel|wandb|mlflow|trackio).*|run_name": (
        "see --report-to, and the tracker's own environment variables"
    ),
    r"group_by_length|shuffle_\w+_datasets|(streaming_multipack_)?buffer_size": (
        "all examples are shuffled together"
    ),
    r"fp8.*|bnb_config_kwargs|double_quantization|upcast_.*": Changes(
        "weights are rounded otherwise; see precision and quantize"
    ),
    r"kto_\w+_weight": Changes("the rarer label is weighted up to match the other"),
    r"trust_remote_code": "a model's own code is never run, so transformers must know its family",
    r"overwrite_output_dir": "add --overwrite to the command",
    r"(auto_)?resume_from_checkpoints?": "`tunesmith resume` goes on with a run of its own",
    r"hub_.*|push_to_hub|hf_.*token": "`tunesmith export` uploads a result",
}

_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(
        ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"), "adamw8bit"
    ),
}
_SCHEDULES = {name: name for name in ("cosine", "linear", "constant")}
_SCHEDULES |= {"constant_with_warmup": "constant"}


def options_of(file: Section, optimizer: str, schedule: str, usual_schedule: str) -> Values:
    """The options that both tools spell alike, with the Trainer's defaults where ours differ."""
    curve = file.take(schedule, str, usual_schedule)
    if curve not in _SCHEDULES:
        file.drop(schedule, Changes("tunesmith has no such schedule, and cosine takes its place"))
    if (name := file.take(optimizer, str, "adamw_torch")) not in _OPTIMIZERS:
        kind = Changes if "adam" in name else Stops  # another's learning rate does not suit AdamW
        file.drop(optimizer, kind("tunesmith has no such optimizer, and AdamW takes its place"))
    ratio, steps = file.take("warmup_ratio", float, 0), file.take("warmup_steps", float, 0)
    betas = [file.take("adam_beta1", float, 0.9), file.take("adam_beta2", float, 0.999)]
    values = {
        "output": file.take("output_dir", str),
        "max_steps": max(0, file.take("max_steps", int, 0)) or None,
        "optimizer": _OPTIMIZERS.get(name),
        "schedule": _SCHEDULES.get(curve, "cosine"),
        "warmup": 0 if curve == "constant" else steps or ratio,
        "weight_decay": file.take("weight_decay", float, 0.0),
        "betas": None if betas == [0.9, 0.999] else betas,
        "epsilon": file.take("adam_epsilon", float),
        "max_grad_norm": file.take("max_grad_norm", float),
        "seed": file.take("seed", int),
        "keep": "best" if file.take("load_best_model_at_end", bool) else "last",
        "keep_checkpoints": file.take("save_total_limit", int),
    }
    for ours, theirs in {"eval_every": "eval_steps", "checkpoint_every": "save_steps"}.items():
        if isinstance(file.peek(theirs), int):
            values[ours] = file.take(theirs, int)
    for key in ("bf16", "fp16", "bfloat16", "float16", "pure_bf16", "torch_dtype"):
        if file.peek(key):
            file.drop(key, "mixed precision is chosen for the device; see precision")
    return values


def epochs(file: Section, key: str, default: float) -> float | None:
    """The number of epochs, unless `max_steps` overrides it."""
    number: float = file.take(key, float, default)
    return None if file.take("max_steps", int, 0) > 0 else number


def held_out_share(file: Section, key: str) -> float | None:
    """The share of the rows to hold out. From 1 up, the other tools take it for a count."""
    share: float = file.take(key, float, 0)
    if share >= 1:
        file.drop(key, Changes("a share of the rows is held out, not a count"))
    return share if share < 1 else None


def agreed(datasets: Sequence[Values], file: Section) -> Values:
    """The data, and the options for reading it, which have to be the same for every dataset."""
    readings = [{k: v for k, v in one.items() if k != "data" and v is not None} for one in datasets]
    for name in {name for reading in readings for name in reading}:
        if len({reading.get(name) for reading in readings}) > 1:
            raise ConfigError(
                f"{file.file}: its datasets differ in their {name}, and a run has one for all.",
                "Import it with one dataset at a time, turn each into a folder with `tunesmith "
                "prepare`, and name those folders as `data`.",
            )
    names = [name for one in datasets for name in one["data"]]
    return {"data": names, **readings[0]} if datasets else {}


def held_out(datasets: Sequence[Values], training: Values, file: Section) -> Values:
    """The options for evaluation datasets, which are read as the training data is."""
    found = agreed(datasets, file)
    names, split = found.pop("data", None), found.pop("split", None)
    if differing := [name for name, value in found.items() if training.get(name) != value]:
        raise ConfigError(
            f"{file.file}: its evaluation data has another {differing[0]} than its training data.",
            "Leave the evaluation data out, and add it to the new config as `eval_data`.",
        )
    return {"eval_data": names, "eval_split": split, "eval_fraction": None} if names else {}


def names_in(file: Section, key: str) -> list[str]:
    """The items of a list, or of a text with commas between them."""
    value = file.take(key) or []
    parts = value if isinstance(value, list) else str(value).split(",")
    return [str(part).strip() for part in parts]


def drop_lora_keys(file: Section) -> None:
    """Drop the keys that a run with no adapter ignores."""
    for key in file.values:
        if str(key).startswith("lora_") and file.peek(key):
            file.drop(key, "with no adapter, every weight trains")


def trains_embeddings(file: Section, key: str) -> bool | None:
    """Whether the modules that train whole beside LoRA take in the embeddings or the head."""
    modules = {*names_in(file, key)}
    if modules and modules != {"embed_tokens", "lm_head"}:
        file.drop(key, Changes("only the embeddings and the LM head train whole, and both or none"))
    return bool(modules & {"embed_tokens", "lm_head"}) or None
