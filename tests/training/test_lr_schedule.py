import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tunesmith.config import Settings
from tunesmith.training.lr_schedule import LRSchedule

WARM_UP = [0.5, 1.0, 1.5, 2.0]


def rates(steps=20, **options):
    schedule = LRSchedule.of(Settings.parse({"learning_rate": 2.0, "warmup": 0.2} | options), steps)
    return [schedule.rate(step) for step in range(1, steps + 1)]


def stock(name, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    factor = transformers.get_scheduler(name, optimizer, 4, 20, options).lr_lambdas[0]
    return WARM_UP + [2 * factor(step) for step in range(4, 20)]


@pytest.mark.parametrize("name", ["constant", "linear", "cosine"])
def test_the_schedule_warms_up_and_then_decays_as_transformers_does(name):
    assert rates(schedule=name) == pytest.approx(stock(name))


def test_a_final_rate_and_wsd_are_those_of_transformers():
    expected = stock("cosine_with_min_lr", min_lr=0.2)
    assert rates(schedule="cosine", final_learning_rate=0.2) == pytest.approx(expected)
    expected = stock(
        "warmup_stable_decay", num_decay_steps=5, decay_type="linear", min_lr_ratio=0.1
    )
    for decay in (5, 0.25):
        assert rates(schedule="wsd", decay=decay, final_learning_rate=0.2) == pytest.approx(
            expected
        )


@pytest.mark.parametrize("name", ["constant", "linear", "cosine", "wsd"])
@pytest.mark.parametrize("warmup", [0, 0.9, 50])
@pytest.mark.parametrize("steps", [1, 2, 7])
def test_no_step_is_wasted_or_above_the_peak_however_short_the_run(name, warmup, steps):
    assert all(
        0 < rate <= 2 + 1e-12 for rate in rates(steps, schedule=name, warmup=warmup, decay=9)
    )


@given(st.sampled_from(["constant", "linear", "cosine", "wsd"]), st.data())
def test_any_changes_of_length_keep_the_rates_of_the_steps_taken(shape, data):
    settings = Settings.parse({"learning_rate": 2.0, "schedule": shape})
    schedule, passed = LRSchedule.of(settings, data.draw(st.integers(1, 60))), 0
    for _ in range(3):
        passed = data.draw(st.integers(passed, schedule.steps))
        steps, old = data.draw(st.integers(max(passed, 1), passed + 60)), schedule
        if steps < old.steps:
            schedule = old.shortened(settings, passed, steps)
        else:
            schedule = old.lengthened(settings, steps)
        new = [schedule.rate(step) for step in range(1, steps + 1)]
        assert new[:passed] == [old.rate(step) for step in range(1, passed + 1)]
        assert all(0 < rate <= 2.0 + 1e-9 for rate in new)
        assert sum(phase.cut_after or phase.steps for phase in schedule.phases) == steps
