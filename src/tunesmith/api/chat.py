"""`chat`: a conversation with a model in the terminal."""

import logging
from typing import Unpack

from tunesmith.api.generate import generate
from tunesmith.config import GenerateOptions, ReplyOptions, SchemaOptions
from tunesmith.config.keywords import GenerateKeywords
from tunesmith.data.sources.find import PathLike
from tunesmith.inference.prompts import OnText, Reply
from tunesmith.reports import conversation, terminal

log = logging.getLogger(__name__)


@terminal.showing()
def chat(target: PathLike, **options: Unpack[GenerateKeywords]) -> conversation.Turns:
    """Talk to `target` on standard input and output. Returns the conversation."""
    chosen = GenerateOptions.parse(options)
    from tunesmith.setup.saved_model import SavedModel

    model = SavedModel.open(target, chosen)
    model.schema_for(chosen)  # refuses a bad one before the weights load
    replying = chosen.select(ReplyOptions).given() | chosen.select(SchemaOptions).given()
    is_raw = chosen.raw or model.chat.is_plain
    if is_raw:
        log.warning("With no chat template, the model continues each line as plain text.")
    with model.loaded.for_generation(1, 1, 1):
        pass  # loads the weights before the first prompt

    def reply(turns: conversation.Turns, on_text: OnText) -> Reply:
        prompt = turns[-1]["content"] if is_raw and "images" not in turns[-1] else turns
        return generate(model, prompt, on_text=on_text, **replying)

    return conversation.converse(reply)
