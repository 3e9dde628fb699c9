"""Starting from an earlier run or adapter: the settings that are taken over from it."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tunesmith.config import DataOptions, Settings, read_yaml
from tunesmith.data.objections import require_columns
from tunesmith.data.prompting import Prompting
from tunesmith.data.sources.source import Source
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError, DataError, ModelError, shell_word
from tunesmith.models.adapters.lora import CONFIG, Adapter, ExpertLora, LoraWeights, TokenRows
from tunesmith.models.sources import Target
from tunesmith.models.targets import find_target
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import EARLIER
from tunesmith.setup import prompting
from tunesmith.setup.preprocessing import build_preprocessor, prepare_for_objective
from tunesmith.shell import as_flag

log = logging.getLogger(__name__)

Reading = TypeVar("Reading", bound=DataOptions)


def as_trained(
    options: Reading, target: Target, sources: list[Source], trained: Prompting | None = None
) -> Reading:
    """The options, with the system prompt of training, and its columns if this data has them.

    `trained` is how a model was prompted in training. The default is `target`'s own.
    """
    if any(source.prepared for source in sources):
        return options
    trained = trained or prompting.of_target(target)
    always = {"system": trained.system, "template_date": trained.template_date}
    left_open = {k: value for k, value in always.items() if value and options[k] is None}
    options, columns = options.replace(**left_open), trained.reading
    if not columns or any(options[name] for name in prompting.COLUMN_OPTIONS):
        return options

    def read(options: Reading) -> TokenStore:
        return prepare_for_objective(sources, build_preprocessor(target, options, sources))[0]

    with suppress(DataError):  # after SFT on the chosen answers, the pairs are still pairs
        if "answer_column" in columns and read(options).traits.ranks_answers:
            return options
    with suppress(DataError):  # this data lacks those columns
        named = options.replace(**columns)
        require_columns(tokens := read(named), named)
        if len(tokens):
            log.info(f"Reading the columns that the run read: {', '.join(columns.values())}.")
            return named
    return options


def with_same_start(asked: Settings, config: Path) -> Settings:
    """The settings of a run's `config`, with the very adapter that the run began from.

    The run that this adapter came from may since have been lengthened, replaced or deleted.
    """
    copy, named = RunFolder(config.parent).initial_adapter, Path(asked.model.initial_adapter or "")
    is_local_start = copy.is_dir() and named.is_absolute()
    if not (is_local_start and str(named) == read_yaml(config).get("initial_adapter")):
        return asked
    wanted = find_target(str(copy)).identity
    for path in (named, *named.parent.glob(f"{EARLIER}*")):
        if (path / CONFIG).exists() and find_target(str(path)).identity == wanted:
            return asked.replace(initial_adapter=str(path))
    return asked.replace(initial_adapter=str(copy))


def with_adapter(asked: Settings, adapter: Adapter) -> Settings:
    """The settings of a run that trains an adapter further. Raises if they would reshape it."""
    merge = f"merge it with `tunesmith export {shell_word(adapter.name)} -o DIR`, and train DIR."
    if asked.model.method == "full":
        raise ModelError(
            f"{adapter.name} is an adapter, and --method full starts from a whole model.",
            f"Leave --method out to train the adapter further, or {merge}",
        )
    fixed = _fixed_by(adapter)
    for name, value in fixed.items():
        given = asked[name]
        is_same = {*given} == {*value} if isinstance(given, list) and value else given == value
        if name in asked.given() and given and not is_same:
            raise ConfigError(
                f"{adapter.name} has {name} {value}, which training it further cannot change.",
                f"Leave {as_flag(name)} out, or {merge}",
            )
    taken = {"quantize": asked.model.quantize or adapter.quantize, "revision": None}
    return asked.replace(**fixed | taken | {"initial_adapter": adapter.name})


def _fixed_by(adapter: Adapter) -> dict[str, Any]:
    config, parts = adapter.config, adapter.branches
    in_decoder = {name: part for name, part in parts.items() if name not in adapter.on_vision}
    layers = {n.split(".")[-2] for n, part in in_decoder.items() if isinstance(part, LoraWeights)}
    has_experts = any(isinstance(part, ExpertLora) for part in parts.values())
    return {
        "rank": config.get("r", 8),
        "alpha": config.get("lora_alpha", 8),
        "dora": bool(config.get("use_dora")),
        "rslora": bool(config.get("use_rslora")),
        "target_modules": [*sorted(layers), *["experts"] * has_experts] or None,
        "train_embeddings": any(isinstance(p, TokenRows) and p.ids is None for p in parts.values()),
        "train_vision": bool(adapter.on_vision),
        "add_tokens": None,
    }
