from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.sources.find import find_sources
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.data.tokenize.preprocessor import Preprocessor


def targets(examples):
    """Each trained token, with the one before it."""
    sequences = [sequence for example in examples for sequence in example]
    return Counter(
        (s.ids[at - 1], s.ids[at]) for s in sequences for at in np.flatnonzero(s.trained)
    )


@pytest.mark.parametrize("start", [False, True])
def test_blocks_are_full_and_keep_documents_apart_and_lose_no_token(tmp_path, start):
    chat = tiny.chat_of(tiny.save_tokenizer(tmp_path, start=start))
    texts = st.text("abcdefghXYZ12", min_size=1, max_size=40)

    @given(
        st.lists(texts, min_size=1, max_size=12), st.integers(4, 20), st.none() | st.integers(0, 9)
    )
    def check(documents, length, seed):
        rows = find_sources([{"text": text} for text in documents])
        pieces = Subset.whole(prepare(rows, Preprocessor(chat, length)))
        packed = Blocks(pieces, length, chat.tokenizer.start_ids, seed)
        blocks = packed.take(np.arange(len(packed)))
        assert targets(blocks) == targets(pieces.take(slice(None)))
        assert all(length - 3 <= sum(map(len, block)) <= length for block in blocks[:-1])
        for sequence in (sequence for block in blocks for sequence in block):
            ids = sequence.ids.tolist()
            assert (ids[0] == 0, 0 in ids[1:], 1 in ids[:-1]) == (start, False, False)

    check()
