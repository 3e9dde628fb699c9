import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tunesmith.ops.pack import Pack
from tunesmith.ops.recurrence import SHARED_WAVES, Waves

# Each sequence branches off an earlier one, so prefixes are nested to any depth.
branches = st.lists(
    st.tuples(st.integers(0, 9), st.integers(0, 120), st.integers(0, 60)), min_size=1, max_size=9
)


def pack_of(branches):
    rows = [[1]]
    for number, (parent, shared, own) in enumerate(branches):
        rows.append([*rows[parent % len(rows)][: 1 + shared], *range(number + 2, number + 2 + own)])
    return Pack.of([tiny.sequence(ids) for ids in sorted(rows)])


def hashes(ids, state=0):
    return [state := (state * 31 + token) % 1_000_003 for token in ids]


def hashing(ids, pieces):
    """A recurrence whose output is a hash of all that it has seen."""
    states = [0] * len(pieces.lengths) if pieces.states is None else pieces.states.tolist()
    each = [hashes(x.tolist(), s) for x, s in zip(ids.split(pieces.lengths), states, strict=True)]
    last = torch.tensor([outputs[-1] for outputs in each]) if pieces.keeps_states else None
    return torch.tensor([output for outputs in each for output in outputs]), last


@given(branches)
def test_a_recurrence_over_the_waves_is_that_over_each_whole_sequence(branches):
    pack = pack_of(branches)
    waves = Waves.of(pack)
    outputs, last = waves.run(hashing, [pack.ids], keeps_states=True)
    expected = [hashes(sequence.ids.tolist()) for sequence in pack.sequences]
    assert [outputs[rows].tolist() for rows in pack.lineage.split(pack.lengths)] == expected
    assert last.tolist() == [each[-1] for each in expected]
    assert waves.run(hashing, [pack.ids], keeps_states=False)[0].equal(outputs)
    assert len(waves.lengths) <= SHARED_WAVES + 1


def test_a_system_prompt_and_each_prompt_of_several_replies_go_through_once():
    rows = [[*range(500), *[600 + n // 4] * 40, *[700 + n] * 9] for n in range(12)]
    pack = Pack.of(list(map(tiny.sequence, rows)))
    assert Waves.of(pack).lengths == [(500,), (40,) * 3, (9,) * 12]


def test_what_a_chat_template_shares_is_not_worth_a_wave():
    pack = Pack.of([tiny.sequence([1, 2, 3, *[9 + n] * 20]) for n in range(12)])
    assert Waves.of(pack).lengths == [(23,) * 12]
