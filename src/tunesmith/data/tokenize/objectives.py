"""A stored example as the teacher reads it."""

from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.examples import Example


def as_the_teacher_sees(example: Example, store: TokenStore) -> Example:
    return store.for_teacher(example)
