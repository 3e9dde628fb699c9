"""Converting an Axolotl config. No plugin or prompt strategy that it names is imported."""

import os
import re
from pathlib import Path

from tunesmith.compat import hf_trainer
from tunesmith.compat.keys import Changes, Conversion, Section, Stops, Values, dropped_from
from tunesmith.config.translating import brief

_OBJECTIVES = ("dpo", "orpo", "simpo", "kto")
_CHAT_TYPES = re.compile(r"chat_template(\.\w+)?|sharegpt.*|input_output")
_FOR_SPEED = re.compile(r"axolotl\.integrations\.(cut_cross|liger|kernels|swanlab|expert_par).*")
_READ_ALIKE = {  # keys of a dataset, and the values that are recognised without them
    "field_messages": {"messages", "conversations", "conversation"},
    "message_field_role": {"role", "from"},
    "message_field_content": {"content", "value"},
    "message_property_mappings": {"role: role", "role: from", "content: content", "content: value"},
    "message_field_training": {"train", "training", "weight"},
    "message_field_training_detail": {"train_detail"},
    "field_chosen": {"chosen"},
    "field_rejected": {"rejected"},
    "field_tools": {"tools"},
    "field_thinking": {"thinking", "reasoning_content"},
    "template_thinking_key": {"thinking", "reasoning_content"},
    "roles": {
        *("system: system", "user: user", "user: human", "tool: tool"),
        *("assistant: assistant", "assistant: gpt"),
    },
    "roles_to_train": {"assistant", "gpt"},
    "train_on_eos": {"turn"},
    "train_on_eot": {"turn"},
    "chat_template": {"tokenizer_default"},
}
_REASONS = hf_trainer.REASONS | {
    r"(model|tokenizer|processor)_type|cls_model_config|tokenizer_(use_fast|legacy|use_mistral.*)"
    r"|lora_fan_in_fan_out|base_model_ignore_patterns|is_\w+_derived_model": (
        "it is found from the model's own files"
    ),
    r"lora_\w+_kernel|use_(\w*kernels|scattermoe|sonicmoe)|experts_implementation|cut_cross_entropy"
    r"|fused_attn_kernel|gemma4_hybrid_attn_impl|flash_optimum|experimental_skip_move_to_device"
    r"|chunked_cross_entropy.*|qlora_sharded_model_loading": "kernels are chosen for the device",
    r"eot_tokens": "the token that ends a turn is found from the chat template",
    r"loss_watchdog_.*": "a run whose loss stops being finite is ended",
    r"quantize_moe_experts": "QLoRA always quantises the experts too",
    r"strict": "it only says how Axolotl checks its config",
    r"freeze_mm_modules": "the vision tower trains only with train_vision",
    r"resize_token_embeddings_to_32x": "it only adds rows that no token uses",
    r"sample_packing.*": Changes(
        "the batch size here counts examples, where Axolotl's counts packed sequences. For steps "
        "as large as those, multiply it by the examples that fit in max_length"
    ),
    r"chat_template(_jinja)?": Changes("the model's own chat template is used"),
    r"roles_to_train": Stops("the assistant's turns are trained, or all with train_on_prompt"),
    r"train_on_eo[st]": Stops("the end of each trained turn is trained, and no other"),
    r"excess_length_strategy": Changes("long rows are cut or skipped; see max_broken"),
    r"tokens": Changes("the tokenizer keeps its own"),
    r"load_in_8bit": Changes("the base is not rounded to 8 bits; to save memory, see quantize"),
}


def convert(file: Section) -> Conversion:
    """The options that an Axolotl config stands for, with Axolotl's defaults where it is silent."""
    objective = _objective(file)
    values: Values = {
        "model": file.need("base_model", str),
        "revision": file.take("revision_of_model") and str(file.peek("revision_of_model")),
        "objective": objective,
        "beta": _beta(file) if objective else None,
        "simpo_gamma": file.take("simpo_gamma", float),
    }
    data = _data(file)
    values |= data | _method(file) | _template(file)
    accumulated = file.take("micro_batch_size", int, 1)
    accumulated *= file.take("gradient_accumulation_steps", int, 1)
    values |= {
        "max_length": file.take("sequence_len", int, 512),
        "max_image_size": size if type(size := file.take("image_size")) is int else None,
        "train_on_prompt": file.take("train_on_inputs", bool) or None,
        "per_device_batch_size": file.take("batch_size", int) or accumulated,
        "learning_rate": (rate := file.need("learning_rate", float)),
        "final_learning_rate": rate * file.take("cosine_min_lr_ratio", float, 0) or None,
        "epochs": hf_trainer.epochs(file, "num_epochs", 1),
        "eval_fraction": hf_trainer.held_out_share(file, "val_set_size"),
        "shuffle": False if file.take("curriculum_sampling", bool) else None,
        "patience": file.take("early_stopping_patience", int),
    }
    values |= hf_trainer.options_of(file, "optimizer", "lr_scheduler", "cosine") | _trackers(file)
    values |= hf_trainer.held_out(list(map(_dataset, file.sections("test_datasets"))), data, file)
    if "warmup_steps" not in file and "warmup_ratio" not in file:
        values["warmup"] = 0.03
    plugins = hf_trainer.names_in(file, "plugins")
    if not all(map(_FOR_SPEED.fullmatch, plugins)):
        file.drop("plugins", Stops("plugins are not run"))
    elif plugins:
        file.drop("plugins", "these are for speed or logging")
    return Conversion(values, dropped_from(file, _REASONS), [] if data else ["`data`"])


def _objective(file: Section) -> str | None:
    for key in ("reward_model", "process_reward_model"):
        if file.peek(key):
            raise file.refusal(key, "tunesmith trains no reward model", "Use Axolotl for this run.")
    if "diffusion" in file:
        raise file.refusal("diffusion", "tunesmith has no such loss", "Use Axolotl for this run.")
    if (name := file.take("rl", str)) not in (None, *_OBJECTIVES):
        raise file.refusal(
            "rl",
            f"only {', '.join(_OBJECTIVES)} are imported",
            "For GRPO, remove `rl` and `trl`, import the rest, and train with --reward.",
        )
    if name == "simpo" and file.take("cpo_alpha", float, 1.0):
        reason = "Axolotl's SimPO adds an SFT loss unless this is 0, and tunesmith's adds none"
        file.drop("cpo_alpha", Stops(reason))
    return name and str(name)


def _beta(file: Section) -> float:
    """The first beta in Axolotl's order, or else TRL's, which is 0.1 for SimPO too."""
    given = [file.section("trl").take("beta", float)]
    given += [file.take(key, float) for key in ("rl_beta", "dpo_beta", "orpo_alpha")]
    return next((beta for beta in given if beta is not None), 0.1)


def _method(file: Section) -> Values:
    if (adapter := file.take("adapter", str) or None) not in (None, "lora", "qlora"):
        raise file.refusal("adapter", "tunesmith has LoRA and QLoRA", "Use lora or qlora.")
    if adapter is None:
        hf_trainer.drop_lora_keys(file)
        return {"method": "full"}
    return {
        "method": "lora",
        "quantize": "nf4" if file.take("load_in_4bit", bool) or adapter == "qlora" else None,
        "initial_adapter": file.take("lora_model_dir", str) or None,
        "rank": file.need("lora_r", int),
        "alpha": file.need("lora_alpha", float),
        "dropout": file.take("lora_dropout", float) or None,
        "target_modules": _targets(file),
        "dora": file.take("peft_use_dora", bool) or None,
        "rslora": file.take("peft_use_rslora", bool) or None,
        "train_embeddings": hf_trainer.trains_embeddings(file, "lora_modules_to_save"),
    }


def _targets(file: Section) -> list[str] | None:
    """The endings of the adapted layers' names, or None for all linear layers."""
    named = file.take("lora_target_modules")
    experts = hf_trainer.names_in(file, "lora_target_parameters")
    if experts:
        reason = "the experts that a token takes share the rank"
        file.drop("lora_target_parameters", Changes(reason))
    if file.take("lora_target_linear", bool) or not named:
        return None
    if isinstance(named, list):
        return [*map(str, named), *experts]
    # A pattern that ends like `.(q|k|v)_proj`, and picks no layers by their numbers.
    ending = re.search(r"\(([\w|]+)\)_proj$", named := str(named))
    if ending and not re.search(r"\d\||\|\d|\|\.\*", named) and named.count("_proj") == 1:
        return [*(f"{name}_proj" for name in ending[1].split("|")), *experts]
    reason = "layers are named by their endings, not by a pattern. All linear layers are adapted"
    file.drop("lora_target_modules", Changes(reason))
    return None


def _template(file: Section) -> Values:
    name = file.take("chat_template", str, "tokenizer_default")
    if not name.startswith("tokenizer_default") and name != "chatml":
        reason = f"the model's own template is used, which may differ from Axolotl's {brief(name)}"
        file.drop("chat_template", Changes(reason))
    special = file.section("special_tokens")
    for key in special.values:
        is_pad = key == "pad_token"
        special.drop(key, "nothing is padded" if is_pad else Changes("the tokenizer keeps its own"))
    tokens = file.take("tokens") if isinstance(file.peek("tokens"), list) else None
    return {
        "chat_template": "chatml" if name == "chatml" else None,
        "system": file.take("default_system_message", str),
        "add_tokens": tokens or None,
    }


def _trackers(file: Section) -> Values:
    keys = {"wandb": "wandb_project", "mlflow": "mlflow_experiment_name"}
    keys["trackio"] = "trackio_project_name"
    projects = {name: file.take(key, str) for name, key in keys.items()}
    used = [name for name in keys if file.take(f"use_{name}", bool, bool(projects[name]))]
    return {"report_to": used or None, "project": next(filter(None, map(projects.get, used)), None)}


def _data(file: Section) -> Values:
    streamed = file.sections("pretraining_dataset")
    found = hf_trainer.agreed(list(map(_dataset, streamed or file.sections("datasets"))), file)
    return found | ({"stream": True} if file.take("streaming", bool) or streamed else {})


def _dataset(entry: Section) -> Values:
    path, files = entry.need("path", str), hf_trainer.names_in(entry, "data_files")
    entry.take("ds_type")
    if files and path in ("json", "csv", "parquet", "arrow", "text"):
        names = files
    elif files:
        is_local = os.path.exists(path)  # noqa: PTH110 (never raises)
        names = [str(Path(path, f)) if is_local else f"hf://datasets/{path}/{f}" for f in files]
    else:
        names = [path]
    split = entry.take("split", str)
    values = {"data": names, "split": None if split == "train" else split}
    values["subset"] = entry.take("name", str)
    for key, known in _READ_ALIKE.items():
        if _texts_in(entry.peek(key)) <= known and entry.peek(key) != []:
            entry.take(key)
    entry.pass_over_idle_keys(but=_READ_ALIKE)
    return values | _columns(entry)


def _columns(entry: Section) -> Values:
    """The columns that a dataset's `type` names. Each row's format is otherwise detected."""
    if own := entry.section("type"):
        keys = ("field_instruction", "field_input", "field_prompt")
        prompt = [own.take(key, str) for key in keys]
        answer = own.take("field_output", str) or own.take("field_completion", str)
        values = {"prompt_column": ",".join(filter(None, prompt)) or None, "answer_column": answer}
        return values | {"system": own.take("system_prompt", str) or None}
    kind = entry.take("type", str, "chat_template")
    if kind in ("completion", "pretrain"):
        return {"text_column": entry.take("field", str) or entry.take("text_column", str, "text")}
    if not _CHAT_TYPES.fullmatch(kind):
        reason = f"rows go through the chat template, and not through the prompt of {brief(kind)}"
        entry.drop("type", Changes(reason))
    if (turns := entry.peek("field_messages")) and turns not in _READ_ALIKE["field_messages"]:
        return {"answer_column": entry.take("field_messages", str)}
    return {}


def _texts_in(value: object) -> set[str]:
    """The texts in a value. Those of a mapping come after their key, as `user: human`."""
    if isinstance(value, dict):
        return {f"{key}: {text}" for key, item in value.items() for text in _texts_in(item)}
    if isinstance(value, list):
        return {text for item in value for text in _texts_in(item)}
    return set() if value is None else {str(value)}
