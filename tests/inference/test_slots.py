from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from tunesmith.inference.slots import Slots

ROOT = "model"


def take(slots, tokens):
    return list(accumulate(tokens, slots.take, initial=ROOT))[1:]


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6) | st.integers(0, 9), max_size=60),
    st.integers(1, 20),
)
def test_a_slot_that_is_found_holds_that_very_prefix(events, most_idle):
    """A list begins a sequence, and a number ends one. `written` stands for the device's cache."""
    slots, running, written = Slots(14, most_idle), [], {}
    for event in events:
        if isinstance(event, int):
            slots.release(running.pop(event % len(running))[1] if running else [])
            continue
        found = slots.find(ROOT, event)
        assert [written[slot] for slot in found] == [event[: n + 1] for n in range(len(found))]
        if len(event) - len(found) + slots.count_idle(found) <= slots.free:
            running.append((event, take(slots, event)))
            written |= {slot: event[: n + 1] for n, slot in enumerate(running[-1][1])}
        assert all(slots.find(ROOT, tokens) == own for tokens, own in running)
        assert slots.free == 14 - len({slot for _, own in running for slot in own})
    assert set(written) <= set(range(1, 15))


def test_a_prefix_stays_until_its_room_is_needed_and_then_shrinks_from_its_end():
    slots = Slots(8, 8)
    for tokens in ([1, 2, 3], [4, 5, 6], [1, 2, 3], [7, 8, 9]):
        slots.release(take(slots, tokens))
    assert [len(slots.find(ROOT, tokens)) for tokens in ([1, 2, 3], [4, 5, 6])] == [3, 2]
    assert not slots.find("another adapter", [1, 2, 3])


def test_idle_slots_are_used_again_before_memory_grows():
    slots, used = Slots(10_000, 20), set()
    for number in range(500):
        used.update(own := take(slots, [number, 1, 2]))
        slots.release(own)
    assert len(used) <= 23
