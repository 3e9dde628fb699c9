"""Reading a chat's images, and writing them into its rendered text and its ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tunesmith.data.chat.rendering import UncarriedError
from tunesmith.data.formats.content import BrokenRowError, Conversation, Message
from tunesmith.data.sources.reach import Reach
from tunesmith.ops.sequence import image_ids
from tunesmith.vision import reading
from tunesmith.vision.decoding import ImageError
from tunesmith.vision.pictures import Picture
from tunesmith.vision.processor import Processor


@dataclass(slots=True)
class ImageReader:
    """Turns paths and URLs into pictures.

    For rows of data, `folder` is their Reach. A plain Path is for images that the user names,
    which may be anywhere. With None, only data URLs are taken.
    """

    processor: Processor
    folder: Reach | Path | None
    may_fetch: bool = False
    files: dict[str, None] = field(default_factory=dict)  # every path that was asked for
    read: dict[str, Picture] = field(default_factory=dict)  # by source

    def with_pictures(self, chat: Conversation) -> Conversation:
        """The chat with its images read and checked. Raises BrokenRowError."""
        if not chat.images:
            return chat
        turns = (replace(t, images=tuple(map(self._picture, t.images))) for t in chat.messages)
        return replace(chat, messages=tuple(turns))

    def _picture(self, source: str | Picture) -> Picture:
        if isinstance(source, Picture):
            return source
        if not source:
            raise BrokenRowError("an image part names no image")
        if source not in self.read:
            try:
                file = self._file(source)
                self.processor.layout(picture := Picture.of(file, self.processor.settings))
            except ImageError as error:
                raise BrokenRowError(f"{reading.name_of(source)} {error}", error.remedy) from None
            self.read[source] = picture
        return self.read[source]

    def _file(self, source: str) -> bytes:
        reach = self.folder
        folder = reach.folder if isinstance(reach, Reach) else reach
        if path := reading.path_of(source, folder):
            if isinstance(reach, Reach) and not reach.allows(path):
                raise ImageError("is outside the data's folder", reach.remedy_for(path))
            self.files[str(path.absolute())] = None
        return reading.read(source, folder, self.may_fetch)


def pictures_of(messages: Sequence[Message]) -> list[Picture]:
    """The pictures of messages whose images have been read."""
    return [image for message in messages for image in message.images if isinstance(image, Picture)]


def with_text_around(pieces: list[str], pictures: list[Picture], processor: Processor) -> str:
    """A rendered chat, from its `pieces` between the placeholders, as the processor expands it."""
    if len(pieces) != len(pictures) + 1:
        raise UncarriedError("drops an image", "Use the model's own chat template.")
    layouts, placeholder = map(processor.layout, pictures), processor.placeholder
    return pieces[0] + "".join(
        layout.before + placeholder + layout.after + piece
        for layout, piece in zip(layouts, pieces[1:], strict=True)
    )


def with_image_ids(
    ids: list[int], placeholder: int, pictures: list[Picture], processor: Processor
) -> list[int]:
    """The ids with each picture's own in the place of its placeholder."""
    left = (image_ids(picture.key, processor.layout(picture).tokens) for picture in pictures)
    return [own for id_ in ids for own in (next(left) if id_ == placeholder else (id_,))]
