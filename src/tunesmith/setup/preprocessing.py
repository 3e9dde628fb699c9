"""Building a model's Preprocessor: its tokenizer, a template it can learn, and its objective."""

import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunesmith.config import DataOptions, Settings
from tunesmith.data import objections
from tunesmith.data.chat import templates
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.prompting import Prompting
from tunesmith.data.sources.source import Source
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.loading import load_outline
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import DataError, ModelError
from tunesmith.models.sources import ModelSource, Target, find_repository
from tunesmith.models.weights import embeddings
from tunesmith.objectives import traits
from tunesmith.runs.folder import fetch_target, find_weights
from tunesmith.shell import as_flag
from tunesmith.vision.families import family_of
from tunesmith.vision.processor import Processor, has_files

log = logging.getLogger(__name__)

_MAX_LENGTH = 2048
_ANY_CONTEXT = 2**15  # for a model with no limit, such as a state-space one
# Prepared data has no columns left, so only these must agree with how it was made.
_FIXED_OPTIONS = {"max_length", "train_on_prompt", "keep_special_tokens", "template_date"}
_FIXED_OPTIONS |= {"system", "fix_text", "max_image_size"}


def open_to_tokenise(
    asked: Settings, sources: list[Source], whole: bool = False
) -> tuple[Settings, Target]:
    """As `open_start`. To spare importing torch, the config may be an outline, unless `whole`."""
    if not (whole or asked.model.is_new or "torch" in sys.modules):
        found = find_repository(find_weights(fetch_target(str(asked.model.name))))
        is_plain = not any("quantization" in key for key in found.read_json("config.json"))
        is_adapter = (found.folder / "adapter_config.json").exists()
        if is_plain and not is_adapter and (outline := load_outline(found.folder)):
            return asked, Target(ModelSource(found, outline), None, found)
    from tunesmith.setup.resolve import open_start

    return open_start(asked, sources)


def chat_format(
    target: Target, template: str | None = None, max_image_size: int | None = None
) -> ChatFormat:
    """Load a model's tokenizer and stop tokens, with `template` in place of its own if given."""
    rows = target.base.text_config.vocab_size
    stops = [id_ for id_ in target.base.stop_ids if 0 <= id_ < rows]
    own, config, processor = target.tokenizer.folder, target.base.config, None
    if family_of(config) and target.base.seed is None:  # a pretrained vision-language model
        folder = own if has_files(own) else target.base.repository.folder
        processor = Processor(folder, config.model_type, max_image_size)
    tokenizer = Tokenizer(own, rows, target.added_tokens)
    if trained := Prompting.read(own):  # a saved template begins with the run's default prompt
        tokenizer.chat_template = trained.as_trained(tokenizer.chat_template)
    return ChatFormat(tokenizer, stops, template, None, processor)


def with_added_tokens(target: Target, tokens: Sequence[str] | None) -> Target:
    """The model with these tokens, whose rows will train. One that it has already keeps its row."""
    if not tokens:
        return target
    folder, rows = target.tokenizer.folder, target.base.text_config.vocab_size
    before, after = Tokenizer(folder, rows).size, Tokenizer(folder, sys.maxsize, tokens)
    ids = sorted(id_ for id_, token in after.added.items() if token.content in tokens)
    base = target.base.with_rows(ids[-1] + 1, [id_ for id_ in ids if id_ >= before])
    return replace(target, base=replace(base, trained_ids=tuple(ids)), added_tokens=tuple(tokens))


def max_length(requested: int | None, model: ModelSource) -> int:
    """The maximum sequence length: as requested or 2,048, capped at the model's context length."""
    length = min(requested or _MAX_LENGTH, model.context or math.inf)
    if requested and length < requested:
        log.warning(f"max_length is {length}, not {requested}: that is the model's context length.")
    return int(length)


def build_preprocessor(
    target: Target, options: DataOptions, sources: Sequence[Source]
) -> Preprocessor:
    """The Preprocessor for `options`. Prepared `sources` fill in those that are unset."""
    chat, values = chat_format(target), options.select(DataOptions).given()
    template = templates.choose_template(options.chat_template, chat.tokenizer)
    required = None if options.chat_template is None else template
    prepared = {source.name: source.prepared for source in sources if source.prepared}
    for name, tokens in prepared.items():
        check_prepared(name, tokens, chat.tokenizer, required)
        if not options.keep_secrets and any("secret" in report.flaws for report in tokens.files):
            raise DataError(
                f"{name} was prepared with a secret in it.",
                "Prepare it again, which removes it, or train it with --keep-secrets.",
            )
        values |= _fixed_by_preparing(name, tokens, values)
        if tokens.has_chats:
            template = required = tokens.recipe.template
    chosen = DataOptions.parse(values)
    length = max_length(chosen.max_length, target.base)
    if prepared and values["max_length"] > length:
        raise DataError(
            f"{next(iter(prepared))} has longer sequences than this model's {length:,} positions.",
            "Prepare it again for this model.",
        )
    chat = chat.with_template(template, chosen.max_image_size)
    preprocessor = Preprocessor(chat, length, chosen, context=target.base.context or _ANY_CONTEXT)
    return preprocessor.on(chosen.template_date if chat.writes_date else None)


def unlearned_markers(model: ModelSource, chat: ChatFormat) -> str:
    """The template's special tokens with untrained embeddings, or "" before the download."""
    if not model.is_downloaded:
        return ""
    ids = embeddings.unlearned(model, chat.marker_ids, chat.stop_id)
    return " and ".join(chat.tokenizer.decode([id_]) for id_ in ids)


def learnable(
    model: ModelSource, preprocessor: Preprocessor, is_fixed: bool, learns_rows: bool
) -> Preprocessor:
    """`preprocessor`, with the plain template if its own has tokens with untrained embeddings.

    With frozen embeddings, a model cannot learn to stop on such a token. `is_fixed` means that the
    template was chosen by the user, and `learns_rows` that the embeddings will train.
    """
    if preprocessor.options.chat_template == "own":
        return preprocessor
    if not (names := unlearned_markers(model, preprocessor.chat)):
        return preprocessor
    problem = f"The chat template writes {names}, which {model.name} has never learned"
    plain = preprocessor.chat.with_template(templates.PLAIN)
    can_be_plain = not unlearned_markers(model, plain)
    if can_be_plain and not is_fixed:
        log.warning(
            f"{problem}, so it gets the plain template. To keep its own, add --train-embeddings."
        )
        return replace(preprocessor, chat=plain)
    if not learns_rows:
        instead = ", or use --chat-template plain" if can_be_plain else ""
        raise ModelError(
            f"{problem}, and LoRA leaves a token's embedding as it is.",
            f"Name it with --add-tokens, or train with --train-embeddings or --method full"
            f"{instead}.",
        )
    log.info(f"{problem}. It will learn that as its embeddings train.")
    return preprocessor


def prepare_for_objective(
    sources: list[Source], preprocessor: Preprocessor
) -> tuple[TokenStore, Preprocessor]:
    """Tokenise the data. With `auto`, pairs and labelled answers are read again as such."""
    if preprocessor.options.objective != "auto":
        return prepare(sources, preprocessor), preprocessor
    try:
        tokens = prepare(sources, preprocessor)
        objections.require_no_judgements(tokens)
    except objections.OtherTaskError as error:
        if error.rows is None:
            raise
        preprocessor = preprocessor.reading_for(traits.default_for(error.rows).name)
        tokens = prepare(sources, preprocessor)
    return tokens, preprocessor


def objective_of_prepared(name: str, tokens: TokenStore, asked: str) -> str:
    """The objective for prepared data. Raises if its rows were read for another kind."""
    prepared, wanted = tokens.traits, traits.named(asked)
    if asked == "auto":
        return asked if prepared.learns_text else prepared.name
    if prepared.rows is not wanted.rows:
        raise DataError(
            f"{name} was prepared for {prepared.title}, not for {wanted.title}.",
            f"Prepare it again with --objective {asked}.",
        )
    return asked


def check_prepared(
    name: str, tokens: TokenStore, tokenizer: Tokenizer, template: str | None
) -> None:
    """Raise unless prepared data matches the tokenizer, and `template` or else the model's."""
    recipe, remedy = tokens.recipe, "Prepare it again, with this model and these options."
    if recipe.tokenizer != tokenizer.identity:
        raise DataError(f"{name} was prepared with another tokenizer.", remedy)
    # A run that was trained on the data has, as its own, the template that the data was given.
    suitable = (recipe.own_template, recipe.template, templates.START + recipe.template)
    matches = template == recipe.template if template else tokenizer.chat_template in suitable
    if tokens.has_chats and not matches:
        raise DataError(f"{name} was prepared with another chat template.", remedy)


def _fixed_by_preparing(name: str, tokens: TokenStore, given: dict[str, Any]) -> dict[str, Any]:
    """The options that prepared data was made with. Raises if the `given` ones differ."""
    fixed = {key: value for key, value in tokens.recipe.options.items() if key in _FIXED_OPTIONS}
    for key, value in fixed.items():
        if given.get(key) not in (None, value):
            raise DataError(
                f"{name} was prepared with {key} {value!r}, not {given[key]!r}.",
                f"Leave {as_flag(key)} out, or prepare the data again with it.",
            )
    fixed["objective"] = objective_of_prepared(name, tokens, given.get("objective", "auto"))
    return fixed
