"""Following a message's remedy as a user would, and reading what `inspect` then trains."""

import re
import shlex
from itertools import groupby

from tunesmith.errors import DataError


def flags_in(remedy, *names):
    """The keywords for these flags, with the values that a shell would make of the remedy's."""
    found = {}
    for name in names:
        value = re.search(rf"--{name.replace('_', '-')} ((?:'[^']*'|\"[^\"]*\"|\S)+)", remedy)[1]
        (found[name],) = shlex.split(value.rstrip(".,"))
    return found


def refusal(function, *arguments, **options):
    """The DataError that a call raises."""
    try:
        function(*arguments, **options)
    except DataError as error:
        return error
    raise AssertionError("the data was accepted")


def trained(inspection):
    """Each run of trained tokens as text, with the tiny models' end tokens written as `$`."""
    runs = (
        "".join(piece for piece, _ in run)
        for example in inspection.examples
        for is_trained, run in groupby(
            zip(example.pieces, example.trained, strict=True), key=lambda pair: pair[1]
        )
        if is_trained
    )
    return [re.sub(r"<\|im_end\|>|</s>|<\|endoftext\|>", "$", text) for text in runs]
