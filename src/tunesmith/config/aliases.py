"""What other trainers call our options: the table behind flags, config files and keywords alike.

The names are those of transformers, TRL, PEFT, Axolotl, Unsloth, LLaMA-Factory and mlx-lm. An entry
holds wherever its `option` exists, and never where its own name is an option.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

ACCUMULATION = "gradient_accumulation_steps"
_TRAINING = "learning_rate"  # an option that every training command has, and no other
_REPLYING = "top_p"


@dataclass(frozen=True, slots=True)
class Same:
    """Another name for an option."""

    option: str


@dataclass(frozen=True, slots=True)
class Switch:
    """True stands for the option's value `on`. False stands for `off`, if nothing else sets it."""

    option: str
    on: Any
    off: Any = None


@dataclass(frozen=True, slots=True)
class Part:
    """A number that gives an option's value together with others."""

    option: str
    meaning: str


@dataclass(frozen=True, slots=True)
class Needless:
    """An option for what tunesmith settles itself. It is accepted with a notice."""

    notice: str
    is_switch: bool = False
    option: str = _TRAINING


@dataclass(frozen=True, slots=True)
class Refused:
    """An option that would change the result in a way that tunesmith does not offer."""

    remedy: str
    option: str | None = _TRAINING
    harmless: tuple[str, ...] = ("false", "none", "no", "0", "0.0")
    """Values, in lower case, that ask for what tunesmith does anyway."""


Alias = Same | Switch | Part | Needless | Refused

_SAME = {
    "model": "model_name_or_path base_model model_name",
    "data": "dataset dataset_name train_file",
    "output": "output_dir",
    "revision": "model_revision revision_of_model",
    "method": "finetuning_type fine_tune_type adapter",
    "quantize": "quantization_bit",
    "rank": "lora_r lora_rank r",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "target_modules": "lora_target_modules lora_target",
    "dora": "use_dora peft_use_dora",
    "rslora": "use_rslora peft_use_rslora",
    "epochs": "num_train_epochs num_epochs",
    "max_steps": "iters",
    "per_device_batch_size": "per_device_train_batch_size micro_batch_size",
    "learning_rate": "lr",
    "final_learning_rate": "min_lr",
    "schedule": "lr_scheduler_type lr_scheduler",
    "warmup": "warmup_steps warmup_ratio",
    "optimizer": "optim",
    "epsilon": "adam_epsilon",
    "seed": "random_state",
    "max_length": "max_seq_length max_seq_len sequence_len cutoff_len block_size",
    "train_on_prompt": "train_on_inputs",
    "text_column": "dataset_text_field",
    "subset": "dataset_config dataset_config_name",
    "split": "dataset_train_split",
    "system": "system_prompt default_system",
    "stream": "streaming dataset_streaming",
    "eval_data": "validation_file",
    "eval_split": "dataset_test_split",
    "eval_fraction": "val_set_size val_size",
    "eval_every": "eval_steps steps_per_eval",
    "eval_batches": "val_batches",
    "patience": "early_stopping_patience",
    "checkpoint_every": "save_steps save_every",
    "keep_checkpoints": "save_total_limit",
    "precision": "mixed_precision dtype torch_dtype",
    "devices": "num_processes nproc_per_node num_gpus",
    "few_shot": "num_fewshot",
    "max_new_tokens": "max_tokens max_completion_length",
    "temperature": "temp",
    "project": "wandb_project mlflow_experiment_name",
    "beta": "pref_beta rl_beta",
    "generations": "num_generations",
    "reward": "reward_funcs",
}


_OTHERS: dict[str, Alias] = {  # by the names that share a meaning
    "fp16": Switch("precision", "fp16", "auto"),
    "bf16": Switch("precision", "bf16", "fp32"),  # after fp16, so that neither means fp32
    "load_in_4bit": Switch("quantize", "nf4"),
    "use_peft": Switch("method", "lora", "full"),
    "full_finetuning": Switch("method", "full", "lora"),
    "load_best_model_at_end": Switch("keep", "best", "last"),
    "use_cpu": Switch("device", "cpu", "auto"),
    "remove_secrets": Switch("keep_secrets", False),
    "completion_only_loss assistant_only_loss mask_prompt": Switch("train_on_prompt", False, True),
    ACCUMULATION: Part("batch_size", "Multiplies `per_device_batch_size`, which it needs."),
    "adam_beta1": Part("betas", "The first of `betas`. Default: 0.9."),
    "adam_beta2": Part("betas", "The second of `betas`. Default: 0.999."),
    "gradient_checkpointing use_gradient_checkpointing grad_checkpoint": Needless(
        "Gradient checkpointing is automatic, in as few layers as memory allows. "
        "--recompute-layers N sets how many, and 0 turns it off.",
        is_switch=True,
    ),
    "packing sample_packing eval_packing eval_sample_packing neat_packing padding_free "
    "group_by_length pad_to_sequence_len": Needless(
        "Sample packing is automatic and does not change the result: examples never attend "
        "to each other, and --batch-size counts examples. --pack-tokens N sets a pack's size.",
        is_switch=True,
    ),
    "attn_implementation": Needless(
        "The attention kernel is chosen for the device, flash attention included.", option="device"
    ),
    "flash_attention flash_attn use_liger_kernel": Needless(
        "Kernels are chosen for the device, flash attention included.",
        is_switch=True,
        option="device",
    ),
    "logging_steps steps_per_report": Needless(
        "Every step is logged, to RUN/metrics.jsonl and RUN/tensorboard."
    ),
    "per_device_eval_batch_size eval_batch_size": Needless(
        "Evaluation packs as many examples as fit in memory."
    ),
    "dataloader_num_workers dataset_num_proc preprocessing_num_workers "
    "dataset_prepared_path": Needless(
        "Data is tokenised in parallel, and cached.", option="max_length"
    ),
    "do_train train": Needless("This command always trains.", is_switch=True),
    "eval_strategy evaluation_strategy evals_per_epoch": Refused(
        "Use --eval-every N for every N steps, or --eval-fraction 0 for no evaluation.",
        harmless=("steps",),
    ),
    "save_strategy saves_per_epoch": Refused(
        "Use --checkpoint-every N for every N steps, or 0 for no periodic checkpoints.",
        harmless=("steps",),
    ),
    "trust_remote_code": Refused(
        "Code that comes with a model or dataset is never run. Leave it out: every architecture "
        "in transformers loads without it.",
        option=None,
    ),
    "deepspeed fsdp fsdp_config": Refused(
        "Use --devices N. The memory plan then picks DDP or FSDP; --shard asks for FSDP "
        "(as ZeRO-3), and --offload-optimizer keeps the optimizer's state on the CPU."
    ),
    "wandb_entity wandb_name wandb_watch wandb_log_model": Refused(
        "Use --report-to wandb, with wandb's own variables, such as WANDB_ENTITY and WANDB_NAME."
    ),
    "load_in_8bit": Refused(
        "To save memory use --quantize nf4 (QLoRA). --quantize int8 is for speed: it multiplies "
        "in 8 bits, and is not LLM.int8()."
    ),
    "overwrite_output_dir": Refused("Use --overwrite."),
    "resume_from_checkpoint": Refused("Run `tunesmith resume RUN`."),
    "push_to_hub hub_model_id": Refused(
        "Afterwards, run `tunesmith export RUN -o hf://user/repo`."
    ),
    "device_map": Refused(
        "Use --device, and to train on several, --devices.", harmless=("auto",), option="device"
    ),
    "train_dataset datasets": Refused(
        "Give it as DATA: the second argument, or `data` in a config file."
    ),
    "eval_dataset": Refused("Give it as --eval-data."),
    "peft_config": Refused("Use --rank, --alpha, --dropout and --target-modules."),
    "lora_target_linear": Refused(
        "Name the layers with --target-modules. Default: all linear layers.", harmless=("true",)
    ),
    "modules_to_save lora_modules_to_save": Refused(
        "For the embeddings and the LM head, use --train-embeddings."
    ),
    "neftune_noise_alpha label_smoothing_factor loftq_config bias": Refused(
        "Leave it out: tunesmith does not have this yet."
    ),
    "stage rl loss_type pref_loss": Refused(
        "Leave it out, and the data picks the loss, or name it with --objective.",
        harmless=("sft", "pt"),
    ),
    "ref_model": Refused("Leave it out. The reference is MODEL, as the run starts."),
    "task_type": Refused(
        "Leave it out: tunesmith trains only causal language models.", harmless=("causal_lm",)
    ),
    "do_sample": Refused("Sample with --temperature above 0.", option=_REPLYING),
}

ALIASES: dict[str, Alias] = {
    **{name: Same(option) for option, names in _SAME.items() for name in names.split()},
    **{name: alias for names, alias in _OTHERS.items() for name in names.split()},
}

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_VALUES: dict[str, dict[str, Any]] = {
    "precision": _PRECISIONS | {"no": "fp32"},
    "dtype": _PRECISIONS,
    "optimizer": {
        **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "adamw"),
        **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw8bit"),
    },
    "schedule": {"constant_with_warmup": "constant", "warmup_stable_decay": "wsd"},
    "max_steps": {"-1": None},
    "target_modules": {"all": None},
}

VALUE_ALIASES: dict[str, dict[str, dict[str, Any]]] = {
    "method": {"qlora": {"method": "lora", "quantize": "nf4"}},
    "quantize": {"4": {"quantize": "nf4"}, "4bit": {"quantize": "nf4"}},
    **{
        option: {theirs: {option: ours} for theirs, ours in values.items()}
        for option, values in _VALUES.items()
    },
}
"""For an option, other tools' values, each with the options that it stands for."""


def aliases_for(options: Container[str]) -> dict[str, Alias]:
    """The aliases that hold for a command with these options."""
    return {
        name: alias
        for name, alias in ALIASES.items()
        if name not in options
        and (alias.option is None or alias.option in options)
        # Only training's `quantize` has nf4 among its values; that of `export` is GGUF's.
        and (alias.option != "quantize" or _TRAINING in options)
    }
