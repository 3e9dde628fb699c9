"""Removing EXIF, XMP, comments and thumbnails from an image file without changing a pixel.

A photo's metadata says where and by whom it was taken. Encoding its pixels again as PNG would drop
the metadata too, but takes about ten times the room.
"""

import re
from collections.abc import Iterator

_PNG_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_WEBP_PIXELS = {b"ALPH", b"VP8 ", b"VP8L", b"ANIM", b"ANMF"}
_WEBP_METADATA_FLAGS = 0b101100  # ICC, EXIF and XMP
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_JFIF, _ADOBE, _START_OF_SCAN, _END = 0xE0, 0xEE, 0xDA, 0xD9


def _png(data: bytes) -> Iterator[bytes]:
    yield data[:8]
    start, kind = 8, b""
    while start < len(data) and kind != b"IEND":
        kind = data[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if kind in _PNG_PIXELS:
            yield data[start:end]
        start = end


def _jpeg(data: bytes) -> Iterator[bytes]:
    yield data[:2]
    end, in_a_scan = 2, False
    while marker := _JPEG_MARKER.search(data, end):
        start, kind = marker.start(), marker[0][1]
        if in_a_scan:
            yield data[end:start]
        if kind == _END:  # phones put further images and video after it
            yield marker[0]
            return
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        segment, in_a_scan = data[start:end], kind == _START_OF_SCAN
        # JFIF's and Adobe's headers tell the decoder the colour space.
        if kind == _JFIF and segment[4:9] == b"JFIF\0":
            yield marker[0] + b"\0\x10" + segment[4:16].ljust(14, b"\0")  # with no thumbnail
        elif kind < _JFIF or (kind == _ADOBE and segment[4:9] == b"Adobe"):
            yield segment
    yield data[end:]


def _webp(data: bytes) -> Iterator[bytes]:
    body, start = bytearray(b"WEBP"), 12
    while start < min(len(data), 8 + int.from_bytes(data[4:8], "little")):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        chunk = data[start : start + 8 + size + size % 2]
        start += len(chunk)
        if chunk[:4] == b"VP8X":
            body += chunk[:8] + bytes([chunk[8] & ~_WEBP_METADATA_FLAGS]) + chunk[9:]
        elif chunk[:4] in _WEBP_PIXELS:
            body += chunk
    yield b"RIFF" + len(body).to_bytes(4, "little") + body


# By Pillow's name for a format: a function that yields the parts of a file to keep.
STRIPPERS = {"PNG": _png, "JPEG": _jpeg, "MPO": _jpeg, "WEBP": _webp}
