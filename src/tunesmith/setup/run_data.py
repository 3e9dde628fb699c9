"""A run's tokens: tokenising its sources, and dividing them into training and held-out rows."""

import logging
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tunesmith import storage
from tunesmith.config import Settings
from tunesmith.data import objections, validation
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Subset, mix, split
from tunesmith.data.sources.source import Source
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.models.sources import Target
from tunesmith.runs.folder import RunFolder
from tunesmith.setup import preprocessing

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RunData:
    """A run's tokenised training data, and its evaluation data if that was named."""

    train: TokenStore
    eval: TokenStore | None
    # Content hashes of examples that this run or an earlier one trains on, and so never holds out.
    seen: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def of_run(cls, folder: RunFolder) -> "RunData":
        """A run's own copy of its tokens."""
        held_out = TokenStore(folder.eval_tokens) if folder.eval_tokens.exists() else None
        seen = np.frombuffer(folder.seen.read_bytes() if folder.seen.exists() else b"", "<u8")
        return cls(TokenStore(folder.train_tokens), held_out, seen)

    @classmethod
    def with_eval(cls, train: TokenStore, held_out: TokenStore) -> "RunData":
        """Data with its own evaluation set. The part of that set which is trained is not scored."""
        content = held_out.column("content")
        trained = train.column("content")[~marked_as_held_out(train)]
        leaked = content[np.isin(content, trained)]
        return cls(train, held_out, leaked if len(leaked) < len(content) else leaked[:0])

    def save(self, folder: RunFolder) -> None:
        """Give a run its own copy of the tokens."""
        places = (folder.train_tokens, folder.eval_tokens)
        for store, place in zip(self.stores, places, strict=False):
            with storage.staged(place) as copy:
                store.copy_to(copy)
        if len(self.seen):
            folder.seen.write_bytes(self.seen.astype("<u8").tobytes())

    @property
    def max_length(self) -> int:
        """The length that holds the sequences of all its stores."""
        return max(int(store.recipe.options["max_length"]) for store in self.stores)

    def trained_on(self, settings: Settings) -> NDArray[np.uint64]:
        """The content hash of each example that a run's result has seen, in earlier runs too."""
        trained = self.split(settings)[0]
        return np.union1d(self.seen, trained.store.column("content")[trained.numbers])

    @property
    def stores(self) -> list[TokenStore]:
        return [store for store in (self.train, self.eval) if store is not None]

    @property
    def image_tokens(self) -> int:
        """The tokens of its largest image, or 0 if it has none."""
        return max(store.pictures.most_tokens for store in self.stores)

    def split(self, settings: Settings) -> tuple[Subset, Subset]:
        """The examples to train on, and those to hold out."""
        is_marked = marked_as_held_out(self.train)
        is_marked &= not is_marked.all()  # then the user has chosen to train on that split
        train = Subset(self.train, np.flatnonzero(~is_marked))
        if self.eval is not None:
            is_seen = np.isin(self.eval.column("content"), self.seen)
            return train, Subset(self.eval, np.flatnonzero(~is_seen))
        if is_marked.any():
            content = self.train.column("content")
            is_seen = np.isin(content, np.union1d(self.seen, content[~is_marked]))
            return train, Subset(self.train, np.flatnonzero(is_marked & ~is_seen))
        fraction, stratify = settings.evaluation.fraction or 0, bool(settings.evaluation.stratify)
        return split(self.train, fraction, settings.run.seed, stratify, self.seen)

    def divide(self, settings: Settings, tokenizer: Tokenizer) -> tuple[Subset | Blocks, Subset]:
        """The examples to train on, mixed and arranged, and those to evaluate on."""
        train, held_out = self.split(settings)
        seed, batch = settings.run.seed, settings.optimizer.batch_size
        if settings.evaluation.batches and batch:
            held_out = held_out.capped(settings.evaluation.batches * batch, seed)
        if settings.data.weights:
            train = mix(train, settings.data.weights, seed)
        return arranged(train, settings, tokenizer), held_out


def marked_as_held_out(tokens: TokenStore) -> NDArray[np.bool_]:
    """For each example, whether its row's `split` says test or validation."""
    files, rows = tokens.column("file"), tokens.column("row")
    is_marked = np.zeros(len(tokens), bool)
    for number, report in enumerate(tokens.files):
        if report.held_out_rows:
            is_marked |= (files == number) & np.isin(rows, report.held_out_rows)
    return is_marked


def arranged(examples: Subset, settings: Settings, tokenizer: Tokenizer) -> Subset | Blocks:
    """The examples as a batch counts them: in pre-training, full blocks of documents."""
    if not (settings.model.from_scratch and settings.data.max_length):
        return examples
    order = settings.run.seed if settings.data.shuffle else None
    return Blocks(examples, settings.data.max_length, tokenizer.start_ids, order)


def tokens_to_train(
    target: Target, sources: list[Source], asked: Settings, learns_rows: bool = True
) -> tuple[TokenStore, Preprocessor]:
    """Tokenise the training data, with a template that the model can learn. It is not validated."""
    options = asked.reading
    preprocessor = preprocessing.build_preprocessor(target, options, sources)
    tokens, preprocessor = preprocessing.prepare_for_objective(sources, preprocessor)
    if tokens.has_chats and not (target.adapter or asked.lora.train_embeddings):
        is_fixed = options.chat_template is not None or any(s.prepared for s in sources)
        other = preprocessing.learnable(target.base, preprocessor, is_fixed, learns_rows)
        if other is not preprocessor:
            tokens, preprocessor = prepare(sources, other), other
    fitted = preprocessor.fitted_to(tokens.files)
    if fitted.max_length > preprocessor.max_length:
        log.info(f"The chats need {fitted.max_length:,} tokens, so that is the --max-length.")
        if any(report.used > report.chats for report in tokens.files):
            tokens = prepare(sources, fitted)  # documents are split at the same length
    if len(tokens) and not all(source.prepared for source in sources):
        objections.require_columns(tokens, options)
    day = tokens.recipe.options["template_date"] if preprocessor.chat.writes_date else None
    if day:
        log.info(f"The chat template writes a date, which is fixed at {day} (--template-date).")
    return tokens, fitted.on(day)


def tokens_to_evaluate(sources: list[Source], preprocessor: Preprocessor) -> TokenStore:
    """Tokenise evaluation data as the training data was. Prepared data must match that too."""
    chat, objective = preprocessor.chat, preprocessor.traits.name
    for source in sources:
        if source.prepared:
            preprocessing.check_prepared(source.name, source.prepared, chat.tokenizer, chat.source)
            preprocessing.objective_of_prepared(source.name, source.prepared, objective)
    return validation.checked(prepare(sources, preprocessor), preprocessor.options)
