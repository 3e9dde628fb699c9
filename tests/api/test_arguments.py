from tunesmith.api.arguments import split_callables
from tunesmith.config.settings import Callables


def brevity(completions, **_):
    return [-len(one) for one in completions]


def test_callables_are_split_off_and_a_reward_leaves_its_name():
    options = {"rank": 4, "metric": max, "reward": ["exact_match", brevity], "callbacks": print}
    rest, callables = split_callables(options)
    assert rest == {"rank": 4, "reward": ["exact_match", "python:brevity"], "callbacks": None}
    assert callables == Callables(max, [brevity], [print])


def test_names_stay_among_the_options():
    options = {"metric": "loss", "objective": "dpo", "callbacks": "own.py:watch"}
    assert split_callables(options) == (options, Callables(None, [], []))
