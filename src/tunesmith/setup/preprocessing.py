"""Building a model's Preprocessor: its tokenizer, a chat template it can learn, and the options."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import replace

from tunesmith.config import DataOptions
from tunesmith.data.chat import templates
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.prompting import Prompting
from tunesmith.data.sources.find import Source
from tunesmith.data.store import Recipe, TokenStore
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import DataError, ModelError
from tunesmith.models.sources import ModelSource
from tunesmith.models.targets import Target
from tunesmith.models.weights import embeddings
from tunesmith.setup import defaults, objective
from tunesmith.vision.families import family_of
from tunesmith.vision.processor import Processor, has_files

log = logging.getLogger(__name__)

_ANY_CONTEXT = 2**15  # for a model with no limit, such as a state-space one
# Prepared data has no columns left, so only these must agree with how it was made.
_FIXED_BY_PREPARING = {"max_length", "train_on_prompt", "keep_special_tokens", "template_date"}
_FIXED_BY_PREPARING |= {"system", "fix_text", "max_image_size"}


def chat_format(
    target: Target, template: str | None = None, max_image_size: int | None = None
) -> ChatFormat:
    """Load a model's tokenizer and stop tokens, with `template` in place of its own if given."""
    rows = target.base.text_config.vocab_size
    stops = [id_ for id_ in target.base.stop_ids if 0 <= id_ < rows]
    own, config, processor = target.tokenizer.folder, target.base.config, None
    if family_of(config) and target.base.seed is None:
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


def encoding(
    target: Target, chat: ChatFormat, options: DataOptions, sources: Sequence[Source] = ()
) -> Preprocessor:
    """Return the Preprocessor for `options`. Prepared `sources` fill in those that are unset."""
    template = templates.choose_template(options.chat_template, chat.tokenizer)
    values = options.model_dump(include=set(DataOptions.model_fields), exclude_unset=True)
    is_chosen = options.chat_template is not None
    for source in sources:
        if source.prepared:
            recipe = source.prepared.recipe
            check_prepared(
                source.name, source.prepared, chat.tokenizer, template if is_chosen else None
            )
            if not options.keep_secrets and any("secret" in r.flaws for r in source.prepared.files):
                raise DataError(
                    f"{source.name} was prepared with a secret in it.",
                    "Prepare it again, which removes it, or train it with --keep-secrets.",
                )
            values = _agreed(source.name, recipe, values)
            asked = str(values.get("objective", "auto"))
            values["objective"] = objective.of_prepared(source.name, source.prepared, asked)
            if source.prepared.has_chats:
                template, is_chosen = recipe.template, True
    chosen = DataOptions.parse(values)
    length = defaults.max_length(chosen.max_length, target.base)
    if too_long := [s for s in sources if s.prepared and values["max_length"] > length]:
        raise DataError(
            f"{too_long[0].name} has longer sequences than this model's {length:,} positions.",
            "Prepare it again for this model.",
        )
    chat = chat.with_template(template, chosen.max_image_size)
    preprocessor = Preprocessor(chat, length, chosen, context=target.base.context or _ANY_CONTEXT)
    return preprocessor.on(chosen.template_date if chat.writes_date else None)


def unlearned_markers(model: ModelSource, chat: ChatFormat) -> str:
    """Name the template's special tokens whose embeddings are untrained, once weights are here."""
    if not model.is_downloaded:
        return ""
    ids = embeddings.unlearned(model, chat.marker_ids, chat.stop_id)
    return " and ".join(chat.tokenizer.decode([id_]) for id_ in ids)


def learnable(
    model: ModelSource, rules: Preprocessor, is_fixed: bool, learns_rows: bool
) -> Preprocessor:
    """Return `rules`, or the plain template if their special tokens have untrained embeddings.

    With frozen embeddings, a model cannot learn to stop on such a token. `is_fixed` means that the
    template was chosen by the user, and `learns_rows` that the embeddings will train.
    """
    if rules.options.chat_template == "own" or not (names := unlearned_markers(model, rules.chat)):
        return rules
    problem = f"The chat template writes {names}, which {model.name} has never learned"
    plain = rules.chat.with_template(templates.PLAIN)
    can_be_plain = not unlearned_markers(model, plain)
    if can_be_plain and not is_fixed:
        log.warning(
            f"{problem}, so it gets the plain template. To keep its own, add --train-embeddings."
        )
        return replace(rules, chat=plain)
    if not learns_rows:
        instead = ", or use --chat-template plain" if can_be_plain else ""
        raise ModelError(
            f"{problem}, and LoRA leaves a token's embedding as it is.",
            f"Name it with --add-tokens, or train with --train-embeddings or --method full"
            f"{instead}.",
        )
    log.info(f"{problem}. It will learn that as its embeddings train.")
    return rules


def check_prepared(
    name: str, tokens: TokenStore, tokenizer: Tokenizer, template: str | None
) -> None:
    """Raise unless prepared data matches the tokenizer, and `template` or else the model's."""
    own, recipe = tokenizer.chat_template, tokens.recipe
    # A run that was trained on it has the template that was used as its own.
    suits_the_model = own in (
        recipe.own_template,
        recipe.template,
        templates.START + recipe.template,
    )
    differs = "tokenizer" if recipe.tokenizer != tokenizer.identity else "chat template"
    suits = template == recipe.template if template else suits_the_model
    if differs == "tokenizer" or (not suits and tokens.has_chats):
        raise DataError(
            f"{name} was prepared with another {differs}.",
            "Prepare it again, with this model and these options.",
        )


def _agreed(name: str, recipe: Recipe, values: dict[str, object]) -> dict[str, object]:
    fixed = {key: value for key, value in recipe.options.items() if key in _FIXED_BY_PREPARING}
    for key, value in fixed.items():
        if values.get(key) not in (None, value):
            raise DataError(
                f"{name} was prepared with {key} {value!r}, not {values[key]!r}.",
                f"Leave --{key.replace('_', '-')} out, or prepare the data again with it.",
            )
    return values | fixed
