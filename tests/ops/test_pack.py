from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import sequence
from tunesmith.backends.world import World
from tunesmith.data.batching.packing import Packer, divide
from tunesmith.ops.pack import Pack

rows = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=9)


def unpacked(pack):
    return [pack.ids[path].tolist() for path in pack.lineage.split(pack.lengths)]


def test_a_shared_prefix_is_laid_down_once():
    pack = Pack.of([sequence([1, 2, 3, 4]), sequence([1, 2, 7, 8], 2), sequence([5, 6])])
    assert pack.ids.tolist() == [1, 2, 3, 4, 7, 8, 5, 6]
    assert pack.positions.tolist() == [0, 1, 2, 3, 2, 3, 0, 1]
    targets = list(zip(pack.target_rows.tolist(), pack.labels.tolist(), strict=True))
    assert targets == [(0, 2), (1, 3), (1, 7), (2, 4), (4, 8), (6, 6)]


@given(rows, st.integers(0, 30), st.none() | st.integers(1, 30))
def test_packs_hold_every_sequence_and_target_within_the_budget(rows, budget, enough):
    packs = Packer(budget, enough=enough).pack([(sequence(ids),) for ids in rows])
    assert sorted(ids for pack in packs for ids in unpacked(pack)) == sorted(rows)
    assert all(len(pack.ids) <= budget or len(pack.segments) == 1 for pack in packs)
    found = Counter(
        (int(pack.positions[row]), int(pack.ids[row]), int(label))
        for pack in packs
        for row, label in zip(pack.target_rows, pack.labels, strict=True)
    )
    assert found == Counter((i, r[i], r[i + 1]) for r in rows for i in range(len(r) - 1))


@given(rows)
def test_one_pack_computes_each_distinct_prefix_once(rows):
    (pack,) = Packer(1000).pack([(sequence(ids),) for ids in rows])
    assert len(pack.ids) == len({tuple(r[: i + 1]) for r in rows for i in range(len(r))})


@given(rows)
def test_values_at_the_targets_split_by_sequence_and_join_again(rows):
    pack = Pack.of([sequence(ids) for ids in sorted(rows)])
    parts = pack.split(pack.labels)
    assert [part.tolist() for part in parts] == [
        one.ids[1:][one.trained[1:]].tolist() for one in pack.sequences
    ]
    assert pack.join(parts).tolist() == pack.labels.tolist()
    assert pack.at_targets(range(len(rows))).tolist() == pack.owners.tolist()


@given(rows)
def test_no_pack_spans_a_length_at_which_rope_changes(rows):
    for pack in Packer(1000, thresholds=(5,)).pack([(sequence(ids),) for ids in rows]):
        assert len({length > 5 for length in pack.lengths}) == 1


def test_a_full_pack_still_takes_sequences_that_share_its_prefix():
    related = [(sequence([*range(100), 200 + n]),) for n in range(8)]
    strangers = [(sequence([n] * 101),) for n in range(8)]
    packer = Packer(1000, enough=64)
    assert (len(packer.pack(related)), len(packer.pack(strangers))) == (1, 8)


@given(rows, st.integers(1, 5), st.integers(0, 30))
def test_workers_share_every_sequence_once_and_run_as_many_passes(rows, workers, budget):
    examples = [(sequence(ids),) for ids in rows]
    shares = [
        Packer(budget, world=World(rank, workers), in_step=True).pack(examples)
        for rank in range(workers)
    ]
    assert len({len(packs) for packs in shares}) == 1
    labels = [label for packs in shares for pack in packs for label in pack.labels.tolist()]
    assert sorted(labels) == sorted(label for ids in rows for label in ids[1:])


def test_uneven_examples_are_divided_by_their_cost():
    lengths = [400, 30, 90, 200, 60, 120, 45, 75]
    examples = [(sequence([n + 1] * length),) for n, length in enumerate(lengths)]
    assert [sum(map(len, share)) for share in divide(examples, 2)] == [505, 515]
