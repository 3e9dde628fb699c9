"""Converting Cerebras Model Zoo's data, trainer and harness files into one config.

A hook or a callback that a file names is only ever compared as text, and never imported.
Schedulers become options that give the same learning rate at every step.
"""

import re
from itertools import pairwise
from pathlib import Path

from tunesmith.compat.keys import Changes, Conversion, Section, Stops, Values, dropped
from tunesmith.compat.zoo_models import architecture_of
from tunesmith.errors import ConfigError

_HOOKS = {
    "text_read_hook": {"text_key": "text_column"},
    "prompt_completion_text_read_hook": {
        "prompt_key": "prompt_column",
        "completion_key": "answer_column",
    },
}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}
# Why an unused key was dropped: the first pattern that matches its path gives the reason.
_REASONS = {
    r"backend|csx": "it is for Cerebras hardware; see --device",
    r"ComputeNorm": "norms are always logged",
    r"logging|log_loss_scale": "every step is logged",
    r"loss_scaling_factor": "fp16 always scales the loss dynamically",
    r"fp16_type|mixed_precision": "`precision` picks the best one that the device supports",
    r"EleutherEvalHarness": "scoring takes its batches and tokens from the run",
    r"processes|num_workers|persistent_workers|prefetch_factor|write_in_batch|data_processor": (
        "data is prepared on all cores, and read from one memory-mapped store"
    ),
    r"shuffle_seed": "`seed` decides the order too",
    r"val_dataloader.*batch_size": "evaluation uses the training batch size",
    r"val_dataloader.*shuffle": "the order does not change a held-out loss",
    r"output_dir": "tokens are cached; `tunesmith prepare` writes them to a folder",
    r"callbacks": "callbacks are not run",
    r"": Changes("tunesmith has no such setting"),
}


_CURVES = {"constant": "constant", "linear": "linear", "cosinedecay": "cosine"}
_REMEDY = (
    "Use ConstantLR, LinearLR, CosineDecayLR or SequentialLR, or remove it and set `schedule`."
)


def convert(files: list[Section]) -> Conversion:
    """The options that the Model Zoo files of one run stand for."""
    for file in files:
        if not (file.section("trainer") or file.section("setup")):
            raise ConfigError(
                f"{file.file}: it has neither one `trainer` nor a `setup`.",
                "Give a config of Axolotl or LLaMA-Factory, or Model Zoo's data, trainer or "
                "harness YAML, not its older `runconfig` format.",
            )
    # The trainer with a `fit` section comes first, since its dataloaders decide the data.
    trainers = [trainer for file in files if (trainer := file.section("trainer"))]
    trainers.sort(key=lambda trainer: "fit" not in trainer)
    values: Values = {}
    for trainer in trainers:
        _merge(values, _trainer_options(trainer.section("init")), trainer)
    fit = trainers[0] if trainers else Section("", "", {})
    values |= _data_options([file for file in files if file.section("setup")], fit)
    left = [dropped(f.file, key, why or _reason(key)) for f in files for key, why in f.left()]
    needs = {
        "architecture": "a `model` or an `architecture`",
        "tokenizer": "a `tokenizer`, unless one is to be trained on the text",
        "data": "`data`",
    }
    return Conversion(values, left, [needs[k] for k in needs if values.get(k) is None])


def _merge(values: Values, more: Values, trainer: Section) -> None:
    for key, value in more.items():
        if value is not None and values.setdefault(key, value) != value:
            raise ConfigError(
                f"{trainer.file}: its {key} differs from that of another file.",
                "Give the files of one run.",
            )


def _trainer_options(init: Section) -> Values:
    loop, model = init.section("loop"), init.section("model")
    steps = loop.take("max_steps", int) or loop.take("num_steps", int)
    values: Values = {"from_scratch": True, "architecture": architecture_of(model)} if model else {}
    values |= {"output": init.take("model_dir", str), "seed": init.take("seed", int)}
    values |= {"max_steps": steps, "epochs": loop.take("num_epochs", int)}
    values |= _optimizer_options(init) | _schedule_options(init, steps)
    values |= _precision_options(init.section("precision"))
    if isinstance(loop.peek("eval_frequency"), int):
        values["eval_every"] = loop.take("eval_frequency", int)
    values["eval_batches"] = loop.take("eval_steps", int)
    values["checkpoint_every"] = init.section("checkpoint").take("steps", int)
    for callback in init.sections("callbacks"):
        if harness := callback.section("EleutherEvalHarness"):
            harness_args = harness.section("eeh_args")
            values["tasks"] = harness_args.take("tasks")
            values["few_shot"] = harness_args.take("num_fewshot", int)
            values["task_folder"] = harness_args.take("include_path", str)
            if isinstance(harness_args.peek("limit"), int):
                values["task_limit"] = harness_args.take("limit", int)
            values["tokenizer"] = harness.take("pretrained_model_name_or_path", str)
    return values


def _optimizer_options(init: Section) -> Values:
    if not (optimizer := init.section("optimizer")):
        return {}
    if [str(name).strip().lower() for name in optimizer.values] != ["adamw"]:
        raise init.refusal("optimizer", "tunesmith has only AdamW", "Use that, or remove the key.")
    adamw = optimizer.section("AdamW")
    if not adamw.take("correct_bias", bool, True):
        adamw.drop("correct_bias", "AdamW's bias correction is always on")
    rate = None if "schedulers" in init else adamw.take("lr", float)
    constant = {"learning_rate": rate, "schedule": "constant", "warmup": 0} if rate else {}
    return constant | {  # with Model Zoo's defaults, which are not ours
        "betas": adamw.take("betas", list, [0.9, 0.999]),
        "epsilon": adamw.take("eps", float, 1e-6),
        "weight_decay": adamw.take("weight_decay", float, 0.0),
        "max_grad_norm": init.section("precision").take("max_gradient_norm", float, 0.0),
    }


def _precision_options(precision: Section) -> Values:
    if not precision.take("enabled", bool, True):
        return {"precision": "fp32"}
    if str(precision.peek("fp16_type")) in _PRECISIONS:
        return {"precision": _PRECISIONS[precision.take("fp16_type")]}
    return {}


def _data_options(files: list[Section], trainer: Section) -> Values:
    """The data options, from the trainer's dataloaders and the data-preprocessing files.

    A dataloader's folder stands for the data file that writes to it, or else holds HDF5 shards.
    """
    fit = trainer.section("fit")
    train = fit.section("train_dataloader")
    held_out = next(iter(fit.sections("val_dataloader")), None)
    values = {"batch_size": train.take("batch_size", int), "shuffle": train.take("shuffle", bool)}
    if "ckpt_path" in fit:
        reason = "it is a pickle; convert it to Hugging Face's form and name that as `model`"
        fit.drop("ckpt_path", Stops(reason))
    for name in ("validate", "validate_all"):
        trainer.drop(name, "`tunesmith evaluate` does this on its own")

    def writes_to(file: Section, loader: Section | None) -> bool:
        written, read = file.section("setup").peek("output_dir"), loader and loader.peek("data_dir")
        return bool(written and read) and Path(str(written)).name == Path(str(read)).name

    for_eval = [file for file in files if writes_to(file, held_out) and not writes_to(file, train)]
    for_training = [file for file in files if not any(file is other for other in for_eval)]
    values["data"] = train.take("data_dir")
    if for_training:
        train.drop("data_dir", "the data file's own source is read instead")
        values |= _source_options(for_training)
    if for_eval:
        found = _source_options(for_eval)
        values |= {"eval_data": found["data"], "eval_split": found.get("split")}
    elif held_out and for_training and not Path(str(held_out.peek("data_dir"))).is_dir():
        held_out.drop("data_dir", "no data file writes to it, so a share of the data is held out")
    elif held_out:
        values["eval_data"] = held_out.take("data_dir")
    return values


def _source_options(files: list[Section]) -> Values:
    values: Values = {}
    names = []
    for file in files:
        setup, processing = file.section("setup"), file.section("processing")
        if setup.take("mode", str, "pretraining") not in ("pretraining", "finetuning"):
            raise setup.refusal("mode", "only text and answers are trained", "Leave that file out.")
        data = setup.section("data")
        is_hub, source = data.take("type", str) == "huggingface", data.need("source", str)
        names.append(f"hf://datasets/{source}" if is_hub else source)
        fixes = [
            section.take("use_ftfy", bool) for section in (file.section("dataset"), processing)
        ]
        found = {
            "split": data.take("split", str),
            "subset": data.take("name", str),
            "tokenizer": processing.take("huggingface_tokenizer", str),
            "max_length": processing.take("max_seq_length", int, 2048),
            "fix_text": any(fixes) or None,
        }
        _merge(values, found | _columns(processing), file)
    return {"data": names} | values


def _columns(processing: Section) -> Values:
    hook = processing.take("read_hook", str, "").rpartition(":")[2]
    if hook not in _HOOKS:
        reason = "hooks are not imported; name columns with --text-column and the like"
        processing.drop("read_hook", Changes(reason))
        return {}
    keys = processing.section("read_hook_kwargs")
    keys = keys.section("data_keys") or keys
    return {ours: keys.take(theirs, str) for theirs, ours in _HOOKS[hook].items()}


def _reason(key: str) -> str:
    return next(why for pattern, why in _REASONS.items() if re.search(pattern, key, re.IGNORECASE))


def _schedule_options(init: Section, steps: int | None) -> Values:
    """The learning-rate options for a trainer's `schedulers`: a named schedule, or `phases`."""
    rates = [one for one in init.sections("schedulers") if not _name(one).endswith("wd")]
    if not rates:
        return {}
    if len(rates) > 1:
        raise init.refusal("schedulers", "all weights share one learning rate", _REMEDY)
    phases = _phases(rates[0])
    first = phases[0]
    if len(phases) > 1 or first["start"] < first["end"] or not first["start"]:
        return {"phases": phases}
    if first["curve"] != "constant" and first["steps"] != steps:
        return {"phases": phases}
    simple = {"learning_rate": first["start"], "schedule": first["curve"], "warmup": 0}
    return simple | ({} if first["curve"] == "constant" else {"final_learning_rate": first["end"]})


def _name(entry: Section) -> str:
    return str(next(iter(entry.values), "")).strip().lower()


def _phases(entry: Section, length: int | None = None, is_last: bool = True) -> list[Values]:
    """One scheduler as a list of phases. `length` is its steps up to the next milestone, if any."""
    name = _name(entry)
    kind, values = name.removesuffix("lr"), entry.section(name)
    if kind == "sequential" and length is None and is_last:
        inner, milestones = values.sections("schedulers"), values.take("milestones", list)
        bounds = [0, *(milestones or ())]
        are_steps = all(isinstance(bound, int) for bound in bounds)
        is_increasing = are_steps and all(low < high for low, high in pairwise(bounds))
        if not inner or (milestones and not (is_increasing and len(bounds) == len(inner))):
            raise values.refusal(
                "milestones",
                "there must be one between each pair of schedulers, in increasing order",
                _REMEDY,
            )
        lengths = [*(high - low for low, high in pairwise(bounds)), *[None] * len(inner)]
        found = (_phases(one, lengths[n], one is inner[-1]) for n, one in enumerate(inner))
        return [phase for phases in found for phase in phases]
    if kind not in _CURVES or values.take("cycle"):
        raise ConfigError(f"{entry.file}: {values.path} has no counterpart.", _REMEDY)
    if kind == "constant":
        rate, own = values.need("learning_rate", float), values.take("total_iters", int)
        steps = length or own or (1 if is_last else values.need("total_iters", int))
        return [{"curve": "constant", "steps": steps, "start": rate, "end": rate}]
    start, end = (values.need(f"{which}_learning_rate", float) for which in ("initial", "end"))
    steps = values.need("total_iters", int)
    if length and length < steps:
        if kind != "linear":
            raise values.refusal("total_iters", "a milestone cuts this curve short", _REMEDY)
        end, steps = start + (end - start) * length / steps, length
    phases = [{"curve": _CURVES[kind], "steps": steps, "start": start, "end": end}]
    if length and length > steps:
        phases.append({"curve": "constant", "steps": length - steps, "start": end, "end": end})
    return phases
