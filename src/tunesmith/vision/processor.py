"""A model's own processor, which decides an image's tiles and tokens. It loads on first use."""

import json
import math
import threading
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tunesmith import storage
from tunesmith.errors import ModelError, gist
from tunesmith.ops.sequence import image_ids
from tunesmith.vision.decoding import ImageError
from tunesmith.vision.families import FAMILIES
from tunesmith.vision.pictures import Picture, Settings

FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

_MOST_SIZES = 2**16
_one_at_a_time = threading.Lock()  # a server's threads share a processor, and so its tokenizer


class Processed(NamedTuple):
    """What the processor makes of one image. Text at either end may merge with the prompt's."""

    before: str
    inputs: dict[str, Any]  # for the model: the image's own ids, and its pixels
    after: str


class ImageLayout(NamedTuple):
    """An image's place in a prompt: its number of tokens, and the text around those."""

    before: str
    tokens: int
    after: str


@dataclass(frozen=True)
class Processor:
    """The processor whose files are in `folder`, with the resolution capped at `max_size`."""

    folder: Path
    model_type: str
    max_size: int | None = None
    _layouts: dict[tuple[int, int], ImageLayout] = field(default_factory=dict, compare=False)

    def capped(self, max_size: int | None) -> "Processor":
        """The processor with this cap, if one is given."""
        return replace(self, max_size=max_size, _layouts={}) if max_size else self

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for an image."""
        return str(self._stock.image_token)

    @property
    def image_processor(self) -> Any:
        """The stock image processor, which knows nothing of the cap."""
        return self._stock.image_processor

    @cached_property
    def settings(self) -> Settings:
        """The arguments that set the resolution."""
        resolution = FAMILIES[self.model_type].resolution
        return resolution(self.image_processor, self.max_size or math.inf)

    @property
    def identity(self) -> str:
        """A cache key for the processed pixels, which differ with and without torchvision."""
        return storage.digest(self._files(), type(self.image_processor).__name__)

    def fingerprint(self) -> str:
        """A cache key for an image's tokens. The processor is not loaded for this."""
        return storage.digest(self._files(), self.max_size)

    def layout(self, picture: Picture) -> ImageLayout:
        """A picture's tokens, which follow from its size. Raises ImageError."""
        if (layout := self._layouts.get(picture.size)) is None:
            before, inputs, after = self.process(picture)
            layout = ImageLayout(before, inputs["input_ids"].shape[1], after)
            if len(self._layouts) < _MOST_SIZES:
                self._layouts[picture.size] = layout
        return layout

    def ids(self, picture: Picture) -> list[int]:
        """The ids that stand for a picture in a sequence."""
        return image_ids(picture.key, self.layout(picture).tokens)

    def process(self, picture: Picture) -> Processed:
        """Run the stock processor on one picture. Raises ImageError."""
        image, stock = picture.decoded(), self._stock
        options = {"add_special_tokens": False, "return_tensors": "pt", **picture.settings}
        with _one_at_a_time:
            try:
                inputs = dict(stock(text=[self.placeholder], images=[[image]], **options))
            except ValueError as error:  # as for a very narrow one
                raise ImageError(f"is refused by the model's processor ({gist(error)})") from None
            ids, marks = inputs["input_ids"][0].tolist(), stock.tokenizer.added_tokens_decoder
            own = [n for n, id_ in enumerate(ids) if id_ in marks and marks[id_].content.strip()]
            start, stop = own[0], own[-1] + 1
            before, after = map(stock.tokenizer.decode, (ids[:start], ids[stop:]))
        if stop - start < 2:
            raise ImageError("is too small for the model")
        for name in ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"):
            if name in inputs:
                inputs[name] = inputs[name][:, start:stop]
        return Processed(before, inputs, after)

    def save(self, folder: Path) -> None:
        """Write the processor's files with the cap in them, so that transformers applies it too."""
        files = self._files()
        if self.max_size:
            nested = files.get(FILES[1], {}).get("image_processor")
            for own in filter(None, (files.get(FILES[0]), nested)):
                own |= self.settings
                for older in ("min_pixels", "max_pixels"):  # Qwen's, which would beat `size`
                    own.pop(older, None)
        for name, settings in files.items():
            storage.write_json(folder / name, settings)

    def _files(self) -> dict[str, Any]:
        paths = (self.folder / name for name in FILES)
        return {path.name: json.loads(path.read_bytes()) for path in paths if path.is_file()}

    @property
    def _stock(self) -> Any:
        return _load(self.folder, storage.digest(self._files()))


def has_files(folder: Path) -> bool:
    """Whether a model's or an adapter's folder has a processor."""
    return any((folder / name).is_file() for name in FILES[:2])


@lru_cache(maxsize=8)
def _load(folder: Path, version: str) -> Any:
    """A folder's stock processor. `version` tells it from an earlier one in the same place."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        stock = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        stock.image_processor, stock.image_token  # noqa: B018 (it may be just a tokenizer)
    except Exception as error:  # each family's class fails in its own way
        said = " ".join(str(error).split())
        if library := next((n for n in ("torchvision", "num2words") if n in said.lower()), None):
            raise ModelError(
                f"For images, this model's processor needs {library}, which cannot be imported.",
                f"Install it with: pip install {library}"
                + " (its version must be the one for your torch)" * (library == "torchvision"),
            ) from None
        raise ModelError(
            f"{folder}: the processor for images cannot be loaded: {said[:200].rstrip('.')}.",
            f"Copy {FILES[0]} and {FILES[1]} from the model that it was made from.",
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    return stock
