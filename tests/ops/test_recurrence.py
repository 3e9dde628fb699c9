import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tunesmith.ops.pack import Pack
from tunesmith.ops.recurrence import STRIDE, Pieces

branches = st.lists(st.tuples(st.integers(0, 70), st.integers(0, 40)), min_size=1, max_size=6)


@given(branches, st.booleans())
def test_a_recurrence_over_the_pieces_is_that_over_each_whole_sequence(branches, carries_state):
    rows = sorted(
        [1, 2, *range(shared), *[99 + n] * own] for n, (shared, own) in enumerate(branches)
    )
    pack = Pack.of([tiny.sequence(ids) for ids in rows])
    pieces = Pieces.of(pack, carries_state)
    ids = pack.ids if pieces.rows is None else pack.ids[pieces.rows]
    states, outputs, ends = {None: ()}, [], []  # the state here is all that has been seen
    for piece, own in zip(pieces.each, ids.split([p.length for p in pieces.each]), strict=True):
        seen = (*states[piece.follows], *own.tolist())
        outputs += [seen[:end] for end in range(len(seen) - piece.new + 1, len(seen) + 1)]
        states |= {} if piece.leaves is None else {piece.leaves: seen}
        ends += [list(seen)] * piece.is_last
        assert piece.length > 1
    assert ends == rows
    assert outputs == list(
        dict.fromkeys(tuple(r[:end]) for r in rows for end in range(1, len(r) + 1))
    )


def test_a_long_prefix_goes_through_a_mixer_once():
    pack = Pack.of([tiny.sequence([*range(500), 600 + n, 7, 8]) for n in range(8)])
    assert len(Pieces.of(pack, True).rows) < len(pack.ids) + 8 * STRIDE
    assert torch.equal(Pieces.of(pack, False).rows, pack.lineage)
