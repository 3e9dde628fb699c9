"""Options that contradict each other, which are refused, and those that would do nothing."""

import logging
from collections.abc import Iterator

from tunesmith.config import RunSettings, Settings
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError
from tunesmith.objectives import traits
from tunesmith.ops.sequence import Role
from tunesmith.shell import as_flag

log = logging.getLogger(__name__)


def reconciled(asked: Settings) -> Settings:
    """The settings with the batch size and the method that they imply. Raises on a conflict."""
    asked = _with_implied_objective(asked)
    if each := asked.optimizer.per_device_batch_size:
        batch, given = each * (asked.parallel.devices or 1), asked.optimizer.batch_size
        if given not in (None, batch):
            raise ConfigError(
                f"per_device_batch_size makes a batch of {batch}, and batch_size is {given}.",
                "Leave one of them out.",
            )
        asked = asked.replace(batch_size=batch, per_device_batch_size=None)
    if asked.model.is_new:
        if asked.model.method == "lora" and "method" in asked.given():
            raise ConfigError("A model from scratch trains every weight.", "Leave --method out.")
        if asked.model.add_tokens:
            raise ConfigError(
                "A model from scratch has no tokens to add to.", "Put them in its --tokenizer."
            )
        for name in ("preserve", "initial_adapter"):
            if asked[name]:
                raise ConfigError(f"`{name}` needs a model that has been trained.", "Leave it out.")
        asked = asked.replace(from_scratch=True, method="full")
    elif asked.model.tokenizer or asked.model.vocab_size:
        raise ConfigError(
            "A model that has been trained needs its own tokenizer.",
            "Add --from-scratch, or leave --tokenizer and --vocab-size out.",
        )
    if asked.parallel.precision == "int16" and asked.parallel.matmul not in ("auto", "native"):
        raise ConfigError(
            f"The {asked.parallel.matmul} matmul has no int16.", "Leave --matmul out."
        )
    if asked.lora.dora and asked.model.quantize == "int8":
        raise ConfigError("DoRA needs weights that int8 does not keep.", "Use --quantize nf4.")
    if asked.model.tokenizer and asked.model.vocab_size:
        raise ConfigError(
            "tokenizer names one that exists, and vocab_size trains a new one.", "Leave one out."
        )
    if asked.model.method == "full" and (asked.lora.target_modules or asked.lora.dropout):
        raise ConfigError(
            "target_modules and dropout belong to LoRA, and --method full trains every weight.",
            "Leave them out, or use --method lora.",
        )
    return asked


def check_weights(weights: list[float] | None, parts: int) -> None:
    """Raise unless there is one mixing weight for each DATA."""
    if weights and len(weights) != parts:
        raise ConfigError(
            f"There are {len(weights)} weights for {parts} DATA.",
            "Give one for each. A folder counts as one, and so does a pattern in quotes.",
        )


def check_for_objective(asked: Settings) -> None:
    """Raise if the objective lacks something that it needs, or cannot work with an option."""
    objective, title = asked.traits, asked.traits.title
    if (needed := objective.chosen_by) and not asked[needed]:
        raise ConfigError(f"A {needed} is needed for {title}.", f"Name one with --{needed}.")
    for option in objective.unsuited:
        if asked[option]:
            raise ConfigError(f"{as_flag(option)} does not work with {title}.", "Leave it out.")
    if objective.needs_beta and asked.objective.beta == 0:
        raise ConfigError(f"With a beta of 0, {title} has no gradient.", "Leave --beta out.")
    has_new_adapter = asked.model.method == "lora" and not asked.model.initial_adapter
    if objective.samples and asked.objective.beta and not has_new_adapter:
        raise ConfigError(
            f"{title}'s KL penalty needs the starting model at every step, which is available "
            "only under a new adapter.",
            "Leave --beta out, or use --method lora on a whole model. `tunesmith export` makes "
            "one from an adapter.",
        )


def warn_of_one_label(asked: Settings, tokens: TokenStore) -> None:
    """Warn if the answers are labelled, and all alike."""
    if asked.traits.rows is traits.RowKind.LABELLED:
        roles = set(tokens.column("role").tolist())
        if len(roles) == 1:
            label = "good" if Role.CHOSEN in roles else "bad"
            log.warning(f"Every answer is labelled as {label}, so no preference can be measured.")


def check_for_images(asked: Settings, has_images: bool, is_packed: bool) -> None:
    """Refuse what does not work with images, and what needs them."""
    if asked.model.train_vision and not has_images and not asked.model.initial_adapter:
        raise ConfigError(
            "No row has an image, so the tower cannot train.", "Leave --train-vision out."
        )
    if has_images and asked.data.stream:
        raise ConfigError("A stream cannot have images.", "Save its rows, and train on the files.")
    if has_images and not is_packed:
        raise ConfigError(
            "Images need tunesmith's own forward pass, which this run lacks.",
            "Leave out --path plain and --device xla. `tunesmith doctor` checks the device.",
        )


def warn_of_idle_options(
    asked: Settings, run: RunSettings, steps: int, held_out: int, has_images: bool
) -> None:
    """Warn of each option that was set, and that the others leave without its effect."""
    for names, reason in _idle(asked, run, steps, held_out, has_images):
        for name in names:
            # A run's own config.yaml names every option, most at a value that asks for nothing.
            if asked[name] not in (Settings.fields()[name].default, 0):
                log.warning(f"{as_flag(name)} has no effect: {reason}.")
    warmup = run.optimizer.warmup
    if not run.optimizer.phases and warmup > steps:
        log.warning(
            f"--warmup is {warmup:,.0f} steps and the run has only {steps:,}, so the learning "
            f"rate reaches just {steps / warmup:.2g} of its peak. Give the warm-up as a share "
            "of the run, as --warmup 0.05."
        )


def _with_implied_objective(asked: Settings) -> Settings:
    """The settings with the objective that a reward or a teacher implies. Raises on a conflict."""
    for implied in reversed(traits.ALL):
        if not (implied.chosen_by and asked[implied.chosen_by]):
            continue
        if asked.objective.name == "auto":
            asked = asked.replace(objective=implied.name)
        elif asked.traits.chosen_by != implied.chosen_by:
            raise ConfigError(
                f"--{implied.chosen_by} belongs to {implied.title}, not to {asked.traits.title}.",
                "Leave one of them out.",
            )
    return asked


def _idle(
    asked: Settings, settings: RunSettings, steps: int, held_out: int, has_images: bool
) -> Iterator[tuple[list[str], str]]:
    """The options that do nothing in this run, with the reason."""
    optimizer, evaluation = settings.optimizer, settings.evaluation
    memory, run = settings.memory, settings.run
    if settings.model.method == "full":
        of_lora = ["rank", "alpha", "dora", "rslora", "train_embeddings"]
        yield of_lora, "it belongs to LoRA, and this run trains every weight"
    of_objectives = {name for other in traits.ALL for name in other.options}
    of_others = sorted(of_objectives.difference(settings.traits.options))
    yield of_others, f"the objective is {settings.objective.name}"
    if settings.traits.has_teacher and settings.objective.teacher_writes:
        yield ["top_logits", "temperature"], "the teacher gives text"
    elif settings.traits.has_teacher:
        yield ["max_new_tokens"], "the teacher gives logits"
    if optimizer.max_steps:
        yield ["epochs", "max_tokens"], "--max-steps says how long to train"
    elif optimizer.max_tokens and asked.optimizer.epochs != optimizer.epochs:
        yield ["epochs"], "--max-tokens says how long to train"
    if optimizer.phases:
        yield ["warmup", "decay", "final_learning_rate"], "`phases` spell out the schedule"
    elif optimizer.schedule != "wsd":
        yield ["decay"], "it belongs to --schedule wsd"
    if optimizer.schedule == "constant" and not optimizer.phases:
        yield ["final_learning_rate"], "a constant schedule does not fall"
    if evaluation.data or evaluation.split:
        yield ["eval_fraction"], "the held-out data is named"
    if not held_out:
        yield ["eval_batches"], "nothing is held out"
    if not (held_out or evaluation.tasks):
        yield ["eval_every"], "nothing is held out"
    if not (held_out and evaluation.every):
        yield ["patience"], "no held-out loss is measured in mid-run"
    if not has_images:
        yield ["max_image_size", "fetch_images"], "no row has an image"
    if not evaluation.questions:
        yield ["passages"], "there are no --questions"
    if not run.report_to:
        yield ["project"], "there is no --report-to"
    if not evaluation.tasks:
        yield ["few_shot", "task_limit", "task_folder", "run_code"], "there are no --tasks"
    if run.checkpoint_every == 0:
        yield ["keep_checkpoints"], "--checkpoint-every is 0"
    elif (run.checkpoint_every or 0) > steps:
        yield ["checkpoint_every"], f"the run has only {steps:,} steps, so none is saved"
    if asked.memory.stream_from == "host" and not memory.stream_layers:
        yield ["stream_from"], "no layer is streamed"
    if not (memory.recompute_layers or memory.stream_layers):
        yield ["offload_activations"], "no layer uses gradient checkpointing (--recompute-layers)"
