"""Reward functions as people write them."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tunesmith.errors import RewardError
from tunesmith.evaluation import rewards
from tunesmith.evaluation.rewards import Attempt, Rewards
from tunesmith.inference.prompts import Reply

ROW = {"messages": [{"role": "user", "content": "?"}], "is_text": True, "answer": "", "columns": {}}
ATTEMPTS = [Attempt(f"row {n}", ROW, Reply("a" * n, True)) for n in range(1, 6)]
CHAT = SimpleNamespace(parser=SimpleNamespace(markers=None))
LENGTHS = [1, 2, 3, 4, 5]

CODE = """
import asyncio, multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

limit = asyncio.Semaphore(2)

@dataclass
class Judge:
    weight: "int"

def length(text):
    return len(text)

def pooled(completions, **kwargs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(length, completions))

async def limited(completions, **kwargs):
    async def one(text):
        async with limit:
            await asyncio.sleep(0)
            return len(text)
    return await asyncio.gather(*map(one, completions))
"""


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(rewards, "_PAUSES", (0, 0))


def score(function, timeout=60):
    return Rewards(["python:judge"], [function], CHAT, timeout).score(ATTEMPTS)


def test_a_file_may_use_a_process_pool_and_a_semaphore_of_its_own(tmp_path, told):
    (file := tmp_path / "my-judges.py").write_text(CODE)
    both = Rewards([f"{file}:pooled", f"{file}:limited"], [], CHAT)
    for _ in range(2):
        assert both.score(ATTEMPTS).totals == [2 * n for n in LENGTHS]
    assert not told.text


def test_a_file_hides_no_module_of_its_name(tmp_path):
    (file := tmp_path / "asyncio.py").write_text(CODE)
    assert Rewards([f"{file}:limited"], [], CHAT).score(ATTEMPTS).totals == LENGTHS
    assert sys.modules["asyncio"] is asyncio


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no alarm")
def test_a_function_may_set_an_alarm_as_math_verify_does():
    def judge(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return list(map(len, completions))

    assert score(judge).totals == LENGTHS


def test_a_passing_failure_is_tried_again():
    failures = [TimeoutError(), ConnectionError()]

    def judge(completions, log_metric):
        log_metric("left", len(failures))
        if failures:
            raise failures.pop()
        return list(map(len, completions))

    found = score(judge)
    assert (found.totals, found.figures) == (LENGTHS, {"left": [0]})


@pytest.mark.parametrize(
    ("judge", "start"),
    [
        (lambda completions: [1 / (len(text) - 4) for text in completions], "row 4: the reward"),
        (lambda completions: 1 / 0, "The reward"),
        (lambda completions: [1 / (len(completions) - 5)] * len(completions), "The reward"),
    ],
)
def test_a_row_is_blamed_only_if_it_is_at_fault(judge, start):
    with pytest.raises(RewardError, match=f"^{start} `judge` raised ZeroDivisionError"):
        score(judge)


def hangs(completions):
    threading.Event().wait(100)


def hangs_and_swallows_everything(completions):
    with suppress(BaseException):
        hangs(completions)
    return LENGTHS


async def hangs_asynchronously(completions):
    await asyncio.sleep(100)


def exits(completions):
    sys.exit()


async def exits_asynchronously(completions):
    async def one():
        sys.exit()

    await asyncio.gather(one())


@pytest.mark.parametrize("in_a_thread", [False, True])
@pytest.mark.parametrize(
    "judge",
    [hangs, hangs_and_swallows_everything, hangs_asynchronously, exits, exits_asynchronously],
)
def test_a_hang_or_an_exit_is_an_error(judge, in_a_thread):
    timeout, problem = (0.05, "--reward-timeout") if "hangs" in judge.__name__ else (60, "sys.exit")
    with ThreadPoolExecutor(1) as pool, pytest.raises(RewardError, match=problem):
        pool.submit(score, judge, timeout).result() if in_a_thread else score(judge, timeout)
