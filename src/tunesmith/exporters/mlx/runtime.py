"""Everything that calls mlx-lm. `call` runs these functions in a helper process.

Importing mlx-lm lowers the process's limit on open files for good, and its functions print.
"""

import os
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import loky
import numpy as np
from numpy.typing import NDArray

from tunesmith.errors import ExportError

P = ParamSpec("P")
T = TypeVar("T")

ELSEWHERE = "Upgrade mlx-lm. Or export it --to gguf, which llama.cpp and Ollama run on a Mac."


class Outline(NamedTuple):
    """A model as mlx-lm builds it."""

    layers: dict[str, bool]  # for each linear layer's name, whether it is a stack of experts
    depth: int
    has_window: bool


class Tokens(NamedTuple):
    """What mlx-lm's tokenizer makes of some texts and chats, and the ids that end a reply."""

    texts: list[list[int]]
    prompts: list[list[int]]
    stops: set[int]


def call(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Return the function's result from the helper process."""
    try:
        result: T = (process := _process()).submit(function, *arguments, **keywords).result()
    except BaseException as error:
        process.shutdown(kill_workers=True)  # it may be dead, or still be writing
        _process.cache_clear()
        if isinstance(error, Exception):
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise ExportError(f"mlx-lm cannot run this model: {reason}.", ELSEWHERE) from None
        raise
    return result


@cache
def _process() -> Any:
    offline = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    return loky.ProcessPoolExecutor(1, timeout=10, initializer=_isolate, env=offline)


def _isolate() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would import it
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115


def has_family(model_type: str) -> bool:
    from mlx_lm.utils import MODEL_REMAPPING

    return bool(find_spec(f"mlx_lm.models.{MODEL_REMAPPING.get(model_type, model_type)}"))


def outline(folder: Path, adapter: Path | None = None) -> Outline:
    """Load a model without reading its weights, which still checks their names and shapes."""
    from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

    model = _load(folder, adapter)
    linear = {name: m for name, m in model.named_modules() if "Linear" in type(m).__name__}
    layers = {name: "Switch" in type(module).__name__ for name, module in linear.items()}
    has_window = any(isinstance(one, RotatingKVCache) for one in make_prompt_cache(model))
    return Outline(layers, len(model.layers), has_window)


def convert(source: Path, folder: Path, bits: int | None, narrow: bool) -> None:
    """Write weights and config in mlx-lm's own layout. With `narrow`, fp32 becomes bf16.

    `mlx_lm.convert` would narrow before it quantises, which can round a short tune away.
    """
    import mlx.core as mx
    from mlx.utils import tree_map_with_path
    from mlx_lm import utils

    model, config = utils.load_model(source, lazy=True)
    if bits:
        model, config = utils.quantize_model(model, config, None, bits)
    may_narrow = getattr(model, "cast_predicate", lambda _: True)

    def narrowed(name: str, x: Any) -> Any:
        return x.astype(mx.bfloat16) if narrow and x.dtype == mx.float32 and may_narrow(name) else x

    model.update(tree_map_with_path(narrowed, model.parameters()))
    utils.save_model(folder, model, donate_model=True)
    utils.save_config(config, folder / "config.json")


def predictions(
    folder: Path, adapter: Path | None, contexts: list[list[list[int]]]
) -> NDArray[np.float32]:
    """Next-token logits [contexts, vocabulary], computed in fp32 from the stored weights."""
    import mlx.core as mx

    model, longest = _load(folder, adapter), max(len(group[-1]) for group in contexts)
    model.set_dtype(mx.float32)
    logits = model(mx.array([group[-1] + [0] * (longest - len(group[-1])) for group in contexts]))
    del model  # nothing has been computed yet, and now each weight is freed once it is used
    rows = [logits[n, len(context) - 1] for n, group in enumerate(contexts) for context in group]
    return np.array(mx.stack(rows))


def tokens(folder: Path, texts: list[str], chats: list[Any], stops: list[int] | None) -> Tokens:
    """Tokenise as mlx-lm's commands do. Without `stops`, the folder's configs give them."""
    from mlx_lm.utils import load_config, load_tokenizer

    stops = stops or load_config(folder).get("eos_token_id")
    tokenizer = load_tokenizer(folder, {"trust_remote_code": False}, stops)
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    chats = chats if tokenizer.has_chat_template else []
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    return Tokens(ids, prompts, tokenizer.eos_token_ids)


def _load(folder: Path, adapter: Path | None) -> Any:
    from mlx_lm.utils import load_adapters, load_model

    model, _ = load_model(folder, lazy=True)
    return load_adapters(model, str(adapter)).eval() if adapter else model
