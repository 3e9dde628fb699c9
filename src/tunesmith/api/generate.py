"""`generate`: a model's reply to one prompt, or to each of a list."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, overload

from tunesmith.config import GenerateOptions, ReplyOptions
from tunesmith.config.keywords import GenerateKeywords
from tunesmith.data.sources.find import PathLike
from tunesmith.errors import ConfigError
from tunesmith.inference import prompts
from tunesmith.inference.prompts import OnText, Reply
from tunesmith.reports import terminal

Prompt = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


@overload
def generate(  # type: ignore[overload-overlap]
    target: PathLike,
    prompt: Prompt,
    *,
    tools: Tools = (),
    images: object = (),
    on_text: OnText | None = None,
    **options: Unpack[GenerateKeywords],
) -> Reply: ...
@overload
def generate(
    target: PathLike,
    prompt: Sequence[Prompt],
    *,
    tools: Tools = (),
    **options: Unpack[GenerateKeywords],
) -> list[Reply]: ...
@terminal.showing()
def generate(
    target: PathLike,
    prompt: Any,
    *,
    tools: Tools = (),
    images: object = (),
    on_text: OnText | None = None,
    **options: Unpack[GenerateKeywords],
) -> Reply | list[Reply]:
    """Reply to a question or to a list of messages, greedily unless `temperature` is set.

    A list of such prompts is answered in batches, and gives a list. A model with no chat template
    continues a text prompt instead. A chat with no system prompt or `tools` gets those that the
    run's rows shared; with `system=""` or `tools=[]` it gets none.

    With a `schema`, the `content` of each reply that has `stopped` is JSON that fits it.

    For a single prompt, `on_text` gets each piece of the reply as it is written, and `images` are
    shown with it: paths, data URLs, bytes or Pillow's images. A message may have image parts too.
    """
    chosen = GenerateOptions.parse(options)
    from tunesmith.inference import batched
    from tunesmith.inference.request import Request
    from tunesmith.inference.ticket import Token
    from tunesmith.setup.saved_model import SavedModel

    model = SavedModel.open(target, chosen)
    trained = model.prompting.with_system(chosen.system)
    replying = chosen.select(ReplyOptions).replace(system=trained.system)
    schema = model.schema_for(chosen)
    chat, context = model.chat, model.target.base.context

    def request(one: Prompt, options: ReplyOptions) -> Request:
        if isinstance(one, str) and not images and prompts.continues_text(chat, options):
            return model.kept_to(schema, Request.of(chat, str(one), options, context))
        asked = prompts.conversation(one, trained, None if tools == () else tools, images)
        if asked.messages[0].role != "system" and not model.has_remarked_on_system:
            model.has_remarked_on_system = True
            trained.remark_on_system(model.name)
        if schema and asked.is_prefilled:
            problem = "A reply that the prompt has begun cannot be kept to a schema."
            raise ConfigError(problem, "Leave out the last message, or the schema.")
        asked = prompts.with_pictures(asked, chat, Path(), options.fetch_images)
        return model.kept_to(schema, Request.of(chat, asked, options, context))

    if not isinstance(prompt, str | Mapping) and prompts.are_prompts(prompt := list(prompt)):
        if on_text:
            raise ConfigError("on_text follows one reply.", "Give one prompt, or leave it out.")
        if images:
            raise ConfigError("images go with one prompt.", "Give each prompt image parts.")
        requests = [request(one, prompts.for_row(replying, n)) for n, one in enumerate(prompt)]
        return batched.write_all(model.loaded, chat.tokenizer, requests)
    asked = [request(prompt, replying)]

    def on_token(token: Token) -> None:
        if on_text and token.text:
            on_text(token.text)

    ((_, reply),) = batched.as_finished(model.loaded, chat.tokenizer, asked, on_token=on_token)
    return reply
