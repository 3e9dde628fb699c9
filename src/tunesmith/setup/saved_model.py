"""`SavedModel`: a run, a checkpoint, an adapter or a model, opened for a command to use."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from tunesmith.config import DataOptions, DeviceOptions, Options, SchemaOptions
from tunesmith.data import objections, validation
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import Json
from tunesmith.data.prompting import Prompting
from tunesmith.data.sources.find import PathLike
from tunesmith.data.sources.source import Source
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError
from tunesmith.inference.engine import LoadedModel
from tunesmith.inference.grammar import for_schema
from tunesmith.inference.request import Request
from tunesmith.models.sources import Target, model_name
from tunesmith.models.targets import find_target
from tunesmith.runs.folder import fetch_target, find_weights, run_around
from tunesmith.setup import answer_schema, continuation, prompting
from tunesmith.setup.preprocessing import build_preprocessor, chat_format, prepare_for_objective


class SavedModel:
    """A model with the prompts and the precision of its run. Its weights load on first use."""

    def __init__(self, target: PathLike, placement: DeviceOptions) -> None:
        self._given = model_name(target)
        self.name = fetch_target(self._given)  # a folder on this machine, or a Hub id
        self.target = find_target(find_weights(self.name))
        self.run = run_around(self.name)
        self.settings = self.run.read_settings() if self.run else None
        self.precision = self.settings.parallel.precision if self.settings else None
        self.placement = placement
        self.has_remarked_on_system = False

    @classmethod
    def open(cls, target: PathLike, options: Options) -> Self:
        """Open `target` where a command's `options` say. One that is open keeps its weights."""
        placement = options.select(DeviceOptions)
        if not isinstance(target, cls):
            return cls(target, placement)
        if given := ", ".join(placement.given()):
            raise ConfigError("The model is open already.", f"Give {given} to `tunesmith.load`.")
        return target

    def __fspath__(self) -> str:
        return self.name

    @property
    def address(self) -> str:
        """A name by which another process finds this model: a URL, a Hub id or a whole path."""
        path = Path(self._given).expanduser()
        return str(path.absolute()) if path.is_dir() else self._given

    @cached_property
    def prompting(self) -> Prompting:
        return prompting.of_target(self.target)

    @cached_property
    def chat(self) -> ChatFormat:
        return self.prompting.dated(chat_format(self.target))

    @cached_property
    def loaded(self) -> LoadedModel:
        return self.load(self.target)

    def load(self, target: Target) -> LoadedModel:
        """This model or a relative, such as its base, in the precision of this model's verdict."""
        return LoadedModel(target, self.placement, self.precision)

    def schema_for(self, options: SchemaOptions) -> Json | None:
        """The schema that the options ask for, if any. Raises if it cannot be enforced."""
        if options.json_schema and options.known_schema:
            raise ConfigError("Two schemas are given.", "Leave out --schema or --known-schema.")
        if not (options.json_schema or options.known_schema):
            return None
        text = options.json_schema or answer_schema.known(self.run, self.chat)
        for_schema(schema := dict(json.loads(text)), self.chat, [])
        return schema

    def kept_to(self, schema: Json | None, request: Request) -> Request:
        """The request, with its reply's content kept to `schema` if there is one."""
        if schema is None:
            return request
        grammar = for_schema(schema, self.chat, request.ids, self.prompting.reasons)
        return replace(request, grammar=grammar, stops=self.chat.stop_ids)

    def tokenise(
        self, sources: list[Source], options: DataOptions, trained: Prompting, quiet: bool = False
    ) -> tuple[TokenStore, ChatFormat]:
        """Data to score this model on, whose rows become prompts as `trained` says.

        It is described and checked, unless it is `quiet` because that was done for another model.
        """
        if any(options[name] for name in prompting.COLUMN_OPTIONS):
            trained = replace(trained, columns=None)
        reading = continuation.as_trained(options, self.target, sources, trained)
        preprocessor = replace(build_preprocessor(self.target, reading, sources), trained=trained)
        tokens, preprocessor = prepare_for_objective(sources, preprocessor)
        if not (quiet and len(tokens)):
            validation.checked(tokens, reading)
        if not all(source.prepared for source in sources):
            objections.require_columns(tokens, reading)
        return tokens, preprocessor.chat
