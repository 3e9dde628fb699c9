"""What is sent of a reply, however its text is cut into pieces."""

from hypothesis import given
from hypothesis import strategies as st

from tunesmith.server.replies import StopFilter

TEXTS = st.text("ab ", min_size=1, max_size=4)


@given(st.lists(TEXTS), st.lists(TEXTS, max_size=3))
def test_nothing_of_a_stop_string_is_sent(pieces, stops):
    while any(stop in "".join(pieces[:-1]) for stop in stops):
        pieces = pieces[:-1]  # the model is stopped there
    text, stopping = "".join(pieces), StopFilter(stops)
    end = min((text.index(stop) for stop in stops if stop in text), default=None)
    sent = [stopping.add(piece, is_last=False) for piece in pieces]
    assert "".join(sent) + stopping.add("", is_last=True) == text[:end]
    assert stopping.has_stopped == (end is not None)
