"""Packing keeps a pair's answers together whenever they fit."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tunesmith.backends.world import World
from tunesmith.data.batching.packing import Packer, weight_of
from tunesmith.ops.sequence import Role

IDS = st.lists(st.integers(0, 2), min_size=1, max_size=12)


@given(
    st.lists(st.tuples(IDS, IDS, IDS), min_size=1, max_size=8),
    st.integers(0, 60),
    st.integers(1, 3),
)
def test_a_pair_that_fits_is_side_by_side_in_one_pack_within_the_budget(rows, budget, workers):
    pairs = [
        tuple(
            replace(tiny.sequence(prompt + answer, len(prompt)), role=role, example=number)
            for role, answer in zip((Role.CHOSEN, Role.REJECTED), answers, strict=True)
        )
        for number, (prompt, *answers) in enumerate(rows)
    ]
    packers = [Packer(budget, (16,), world=World(rank, workers)) for rank in range(workers)]
    packs = [pack for packer in packers for pack in packer.pack(pairs)]
    places = {
        id(s): (n, place) for n, pack in enumerate(packs) for place, s in enumerate(pack.sequences)
    }
    assert len(places) == 2 * len(pairs)
    assert all(len(pack.segments) == 1 or weight_of(pack) <= budget for pack in packs)
    for chosen, rejected in filter(packers[0].keeps_together, pairs):
        number, place = places[id(chosen)]
        assert places[id(rejected)] == (number, place + 1)
