import math

import pytest

import tunesmith
from tests import tiny
from tunesmith.data.batching.ordering import Subset, mix, split
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError


@pytest.fixture
def store(llama, tmp_path):
    def prepared(*parts):
        files = [tiny.write_rows(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate(parts)]
        tunesmith.prepare(llama, files, tmp_path / "prepared")
        return TokenStore(tmp_path / "prepared")

    return prepared


@pytest.mark.parametrize(("fraction", "held"), [(0.001, 1), (0.5, 11), (0.95, 21), (0.99, 21)])
def test_any_fraction_holds_some_out_and_leaves_some(store, fraction, held):
    assert list(map(len, split(store(tiny.questions(22)), fraction, 0))) == [22 - held, held]


def test_a_fraction_that_cannot_be_met_is_reported_once(store, told):
    tokens = store(tiny.questions(1) * 3)
    for _ in range(2):
        assert list(map(len, split(tokens, 0.5, 0))) == [3, 0]
    assert told.text.count("so none is held out") == 1


def test_a_weight_with_no_example_to_act_on_is_reported(store, told):
    whole = Subset.whole(store(tiny.questions(9)[:8], tiny.questions(9)[8:]))
    assert len(mix(Subset(whole.store, whole.numbers[:8]), [1, 5], 0)) == 8
    assert "DATA 2 has no example left" in told.text


def test_weights_that_are_too_far_apart_are_refused(store):
    whole = Subset.whole(store(tiny.questions(9)[:8], tiny.questions(9)[8:]))
    for weights in ([1, 1e5], [1, 1e308], [1e-320, 1], [1, math.inf]):
        with pytest.raises(ConfigError, match="a smaller weight"):
            mix(whole, weights, 0)
    assert len(mix(whole, [1, 10], 0)) == 88
