"""GRPO, against TRL's trainer on the same samples."""

import json
import re
import signal
from functools import partial

import pytest
import torch

import tunesmith
from tests import tiny
from tests.objectives import peers
from tests.objectives.peers import OURS, letters, prompts
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat import templates
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import ConfigError, DataError
from tunesmith.evaluation import rewards
from tunesmith.evaluation.rewards import Attempt, Rewards
from tunesmith.inference import generator
from tunesmith.inference.prompts import Reply
from tunesmith.objectives.grpo import GRPO
from tunesmith.runs import checkpoints

SHORT = {"reward": letters, "generations": 4, "max_new_tokens": 6}


@pytest.fixture
def sampled(monkeypatch):
    """Fills with each step's prompts and replies, as (ids, length of the prompt)."""
    steps, prepare = [], GRPO.prepare

    def record(self, batch, model):
        batch = prepare(self, batch, model)
        steps.append([(s.ids.tolist(), int(s.trained.argmax())) for g in batch.examples for s in g])
        return batch

    monkeypatch.setattr(GRPO, "prepare", record)
    return steps


def trl_on(samples, model, reward, **options):
    """TRL's trainer, with these samples in place of its own."""
    trl = pytest.importorskip("trl")
    trainer = peers.trl_trainer(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        model,
        prompts(3),
        12,
        {"reward_funcs": reward} | options.pop("arguments", {}),
        num_generations=4,
        shuffle_dataset=False,
        **options,
    )
    steps = iter(samples)

    def generate(input_ids, **_):
        replies = [torch.tensor(ids[start:]) for ids, start in next(steps)]
        padding = trainer.processing_class.pad_token_id
        return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(replies, True, padding)], 1)

    trainer.model.generate = generate
    return trainer


@pytest.mark.parametrize("packing", [{}, {"pack_tokens": 50}, {"path": "plain"}], ids=str)
def test_losses_and_gradients_equal_trls(train, model, gradients, sampled, packing):
    def flat_for_one(completion_ids, wanted, **kwargs):
        return [
            0 if w == "e" else sum(ids) % 7 for ids, w in zip(completion_ids, wanted, strict=True)
        ]

    options = OURS | SHORT | packing | {"reward": flat_for_one, "temperature": 0.6}
    run = train("run", model, prompts(3), **options)
    theirs = peers.steps_of(trl_on(sampled, model, flat_for_one, temperature=0.6))
    peers.assert_same_steps(run, gradients, theirs)
    for ours, other in zip(tiny.metrics_of(run.path), theirs[0], strict=True):
        expected = (other["reward"], other["frac_reward_zero_std"])
        assert (ours["reward"], ours["flat_groups"]) == pytest.approx(expected)


def test_a_reward_of_none_has_no_advantage_as_in_trl(train, model, gradients, sampled):
    def judge(completion_ids, wanted, **kwargs):
        """It scores no reply to the second prompt, and three of the four to each other."""
        pairs = enumerate(zip(completion_ids, wanted, strict=True))
        return [None if w == "e" or n % 4 == 1 else -1 - sum(ids) % 7 for n, (ids, w) in pairs]

    run = train("run", model, prompts(3), **OURS | SHORT | {"reward": judge})
    theirs = peers.steps_of(trl_on(sampled, model, judge))
    peers.assert_same_steps(run, gradients, theirs)
    for ours, other in zip(tiny.metrics_of(run.path), theirs[0], strict=True):
        assert (ours["reward"], ours["unscored"]) == pytest.approx((other["reward"], 0.5))


def test_held_out_replies_without_a_reward_are_outside_the_mean(train, model):
    def judge(wanted, **kwargs):
        return [None if letter in "ae" else -1 for letter in wanted]

    options = SHORT | {"reward": judge, "max_steps": 1, "eval_fraction": 0.5}
    run = train("run", model, prompts(20), **options)
    assert run.summary.metrics == run.evaluate(prompts(5), reward=judge).metrics == {"reward": -1}


def test_the_kl_penalty_equals_trls(train, model, gradients, sampled):
    import peft

    options = OURS | SHORT | {"method": "lora", "beta": 5.0, "learning_rate": 0.01}
    start = train("start", model, prompts(3), **options | {"max_steps": 1, "learning_rate": 1e-30})
    gradients.clear(), sampled.clear()
    run = train("run", model, prompts(3), **options)
    lora = {"peft_config": peft.LoraConfig.from_pretrained(start.path / "adapter")}
    lora["peft_config"].inference_mode = False
    trainer = trl_on(sampled, model, letters, beta=5.0, arguments=lora)
    peft.set_peft_model_state_dict(trainer.model, tiny.weights_of(start.path))
    trainer.args.learning_rate = 0.01
    peers.assert_same_steps(run, gradients, theirs := peers.steps_of(trainer))
    assert tiny.metrics_of(run.path)[-1]["kl"] == pytest.approx(theirs[0][-1]["kl"], rel=1e-2)
    assert theirs[0][-1]["kl"] > 1e-4


@pytest.mark.parametrize("method", ["lora", "full"])
def test_replies_are_drawn_from_the_very_probabilities_that_are_trained(
    train, model, monkeypatch, method
):
    """Also after large steps, which a sampler with stale weights would not follow."""
    drawn, scored = [], []
    advance, loss = generator.advance, GRPO.loss

    def draw(tickets, logits):
        chances = (logits / 0.6).log_softmax(-1)
        tokens = advance(tickets, logits)
        drawn.extend(chances[range(len(tokens)), [token.id for token in tokens]].tolist())
        return tokens

    def score(self, outputs, pack):
        scored.extend(outputs.tempered(0.6).scores()[0].tolist())
        return loss(self, outputs, pack)

    monkeypatch.setattr(generator, "advance", draw)
    monkeypatch.setattr(GRPO, "loss", score)
    options = {"method": method, "temperature": 0.6, "eval_fraction": 0, "max_steps": 3}
    options["reward"] = lambda completions: range(len(completions))  # so that no group is flat
    train("run", model, prompts(4), **SHORT | options, learning_rate=0.03)
    assert sorted(drawn) == pytest.approx(sorted(scored), abs=1e-3)


def test_draws_depend_only_on_the_seed_the_step_and_the_row(train, model, sampled):
    options = SHORT | {"max_steps": 1, "shuffle": False, "eval_fraction": 0}
    for number, more in enumerate([{}, {"batch_size": 1, "pack_tokens": 40}, {"seed": 1}]):
        train(f"run{number}", model, prompts(4), **options | more)
    usual, alone, reseeded = sampled
    assert usual[:4] == alone != reseeded[:4]
    assert len({tuple(ids) for ids, _ in usual}) == 16


def test_it_learns_a_reward_and_shows_its_samples(train, model):
    rows = [row | {"wanted": "e"} for row in prompts(40)]
    options = SHORT | {"max_steps": 16, "eval_fraction": 0.3, "generations": 8, "method": "full"}
    run = train("run", model, rows, **options | {"learning_rate": 3e-3, "samples": 2})
    summary = run.summary
    assert (summary.objective, summary.verdict.status) == ("grpo", "unproven")
    assert summary.verdict.causes[0] == "unstopped"  # this reward pays for every further letter
    assert summary.metrics["reward"] > summary.metrics_before["reward"] + 1
    assert "Step 16: What is" in (run.path / "report.html").read_text()
    with pytest.raises(ConfigError, match="run only if you name it"):
        run.evaluate(rows)
    compared = tunesmith.compare(run.path, reward=letters)
    assert compared.models[1].metrics == pytest.approx(summary.metrics)
    assert run.evaluate(rows, reward=letters).metrics["reward"] > summary.metrics_before["reward"]


ASKED = {"role": "user", "content": "Tide?"}
TIDE = {"name": "tide", "arguments": {"port": "Arden", "high": True}}
CALLED = {"role": "assistant", "tool_calls": [{"type": "function", "function": TIDE}]}
EXCHANGE = [ASKED, CALLED, {"role": "tool", "content": "6"}, {"role": "assistant", "content": "6"}]


def rewarded(model, rows, folder, reward, replies, **options):
    """The reward of each reply to the first row."""
    tunesmith.prepare(
        model, rows, output=folder, objective="grpo", chat_template="builtin", **options
    )
    chat = ChatFormat(Tokenizer(model, 10**6)).with_template(templates.CHATML)
    store, scorer = TokenStore(folder), Rewards([reward], [], chat)
    scorer.check(Subset.whole(store))
    return scorer.score([Attempt("", store.extras(0), Reply(r, True)) for r in replies]).totals


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, CALLED]},
        {"messages": EXCHANGE},
        {"prompt": [ASKED], "completion": [CALLED]},
    ],
)
def test_the_tool_rewards_pay_for_the_right_call_alone(model, tmp_path, row):
    right = f"<tool_call>\n{json.dumps(TIDE)}\n</tool_call>"
    replies = [right, right.replace("Arden", "Brill"), right.replace("true", "1"), "noise", ""]
    for reward, expected in {"tool_call": [1, 0, 0, 0, 0], "tool_name": [1, 1, 1, 0, 0]}.items():
        found = rewarded(model, [row], tmp_path / reward, reward, replies)
        assert found == expected


def test_the_answer_after_a_tool_call_is_checked_if_the_chat_is_named_as_the_answer(
    model, tmp_path
):
    rows, replies = [{"messages": EXCHANGE}], ["6", "7"]
    check = partial(rewarded, model, rows, reward="final_number", replies=replies)
    with pytest.raises(DataError, match="--answer-column messages"):
        check(tmp_path / "call")
    assert check(tmp_path / "last", answer_column="messages") == [1, 0]


@pytest.mark.parametrize("reward", ["final_number", "field_f1", "tool_call"])
def test_a_reward_that_cannot_tell_the_right_answers_stops_the_run(train, model, tmp_path, reward):
    rows = [{"prompt": "Which sea?", "answer": "Baltic"}]
    with pytest.raises(DataError, match=f"{reward} pays no more for the right answers"):
        train("run", model, rows, **SHORT | {"reward": reward}, chat_template="builtin")
    assert not (tmp_path / "run").exists()


def test_a_function_that_prefers_silence_needs_a_flag(train, model):
    def inverted(completions, answer, **kwargs):
        return [text != right for text, right in zip(completions, answer, strict=True)]

    rows, options = tiny.questions(4), SHORT | {"reward": inverted, "max_steps": 1}
    with pytest.raises(ConfigError, match=r"(?s)pays 1 more for an empty reply.*--no-check-reward"):
        train("run", model, rows, **options)
    assert train("run", model, rows, **options, check_reward=False).summary.steps == 1


def test_equal_rewards_are_a_warning_and_the_verdicts_cause(train, model, told):
    rows = tiny.questions(30)
    run = train("run", model, rows, **SHORT | {"reward": "exact_match"}, eval_fraction=0.3)
    assert {row["flat_groups"] for row in tiny.metrics_of(run.path)} == {1}
    assert "got the same reward" in told.text
    assert (run.summary.verdict.status, run.summary.verdict.causes[0]) == (
        "unproven",
        "flat_groups",
    )


def test_functions_written_for_trl_get_what_trl_gives_them(train, model):
    seen = {}

    def conversational(prompts, completions, solution, trainer_state, log_metric, **kwargs):
        seen.update(kwargs, prompt=prompts[0], completion=completions[0], solution=solution)
        log_metric("step_seen", trainer_state.global_step)
        for name in own:
            log_metric(name, -7)
        return [None if n % 2 else 1.0 for n in range(len(prompts))]

    async def asynchronous(completions, **kwargs):
        return torch.full([len(completions)], 0.25)

    turns = [{"role": "system", "content": "sea"}, {"role": "user", "content": "moon"}]
    first = train("first", model, prompts(1), **SHORT | {"max_steps": 1, "beta": 0.1})
    own = [*tiny.metrics_of(first.path)[0], "eval_loss"]
    rows = [{"prompt": turns, "solution": {"steps": [1, 2]}, "Level": 3}]
    run = train("run", model, rows, **SHORT | {"reward": [conversational, asynchronous]})
    assert (seen["prompt"], seen["completion"][0]["role"]) == (turns, "assistant")
    assert (seen["solution"], seen["Level"]) == ([{"steps": [1, 2]}] * 4, [3] * 4)
    last = tiny.metrics_of(run.path)[-1]
    assert (last["reward"], last["reward/conversational"], last["step_seen"]) == (0.75, 1, 3)
    assert {name for name, value in last.items() if value == -7} == {f"logged/{n}" for n in own}


@pytest.mark.parametrize(
    ("value", "problem"),
    [("1 / 0", "raised ZeroDivisionError .*rewards.py, line 2"), ("float('nan')", "gave nan")],
)
def test_a_reward_that_fails_is_named_with_its_row_and_the_run_goes_on_once_it_is_mended(
    train, model, tmp_path, monkeypatch, value, problem
):
    monkeypatch.setattr(rewards, "_PAUSES", ())
    code = "def score(completions, wanted, **_):\n    return [{} if w == 'u' else len(c) for c, w in zip(completions, wanted)]"  # noqa: E501
    (file := tmp_path / "rewards.py").write_text(code.format(value))
    data = tiny.write_rows(tmp_path / "prompts.jsonl", prompts(8))
    options = SHORT | {"reward": f"{file}:score", "shuffle": False, "eval_fraction": 0}
    with pytest.raises(DataError, match=f"prompts.jsonl, row 5: the reward `score` {problem}"):
        train("run", model, data, **options)
    file.write_text(code.format(0))
    tiny.assert_same_run(
        tunesmith.resume(tmp_path / "run").path, train("whole", model, data, **options).path
    )


@pytest.mark.parametrize(
    ("line", "problem"),
    [("sys.exit()", r"called sys.exit\(\)"), ("time.sleep(100)", "gave no result in 1 seconds")],
)
def test_a_reward_that_exits_or_hangs_ends_the_run_with_a_checkpoint(
    train, model, tmp_path, line, problem
):
    (file := tmp_path / "judge.py").write_text(
        "import sys, time\n"
        "def score(completions, trainer_state):\n"
        f"    if trainer_state.global_step == 2: {line}\n"
        "    return list(map(len, completions))"
    )
    with pytest.raises(DataError, match=f"^The reward `score` {problem} at .*judge.py, line 3"):
        train("run", model, prompts(4), **SHORT | {"reward": f"{file}:score"}, reward_timeout=1)
    assert checkpoints.read_state(checkpoints.newest(tmp_path / "run/checkpoints"))["step"] == 2


def test_a_run_with_a_callable_resumes_exactly_once_it_is_given_again(train, stopped, model):
    folder = stopped(2, signal.SIGINT, model=model, rows=prompts(22), **SHORT)
    with pytest.raises(ConfigError, match="Give it again"):
        tunesmith.resume(folder)
    tunesmith.resume(folder, reward=letters)
    whole = train("whole", model, prompts(22), **tiny.STOPPABLE | SHORT)
    tiny.assert_same_run(whole.path, folder)
    groups = [json.loads((run / "rollouts.json").read_text()) for run in (folder, whole.path)]
    assert groups[0] == groups[1]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"reward": lambda completions, truth: 0}, "missing a required argument: 'truth'"),
        ({"reward": "final_number"}, "row 1: it has no right answer"),
        ({"reward": "loss"}, "no score of a single reply"),
        ({"reward": None, "objective": "grpo"}, "A reward is needed"),
        ({"devices": 2}, "cannot reach other workers"),
        ({"beta": 0.1, "method": "full"}, "needs the starting model"),
        ({"reward": None}, re.escape("add --reward")),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_begins(
    train, model, tmp_path, options, problem
):
    with pytest.raises((ConfigError, DataError), match=problem):
        train("run", model, [{"prompt": "sea"}], **SHORT | {"reward": lambda **_: 0} | options)
    assert not (tmp_path / "run").exists()
