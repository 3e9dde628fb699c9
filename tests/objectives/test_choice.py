"""A user's own objective, against the same loss on the stock model."""

import shutil
from dataclasses import dataclass

import pytest
import torch
import yaml

import tunesmith
from tests import tiny
from tests.objectives.peers import OURS, pairs
from tunesmith.errors import ConfigError

FILE = """
import tunesmith

class Focal(tunesmith.SFT):
    def loss(self, outputs, pack):
        logprobs = outputs.logprobs()
        return tunesmith.Loss(-((1 - logprobs.exp()) ** 2 * logprobs).sum())
"""


@dataclass(frozen=True)
class Focal(tunesmith.SFT):
    """Focal loss (Lin et al., 2017): a token counts less the likelier it already is."""

    gamma: float = 2

    def loss(self, outputs, pack):
        logprobs = outputs.logprobs()
        total = -((1 - logprobs.exp()) ** self.gamma * logprobs).sum()
        return tunesmith.Loss(total, {"probability": logprobs.exp().sum(), "tokens": len(logprobs)})


class IPO(tunesmith.DPO):
    """IPO (Azar et al., 2023), as a loss on a pack."""

    def loss(self, outputs, pack):
        pairs = self.pairs(outputs, pack)
        return pairs.sum((pairs.chosen - pairs.rejected - 1 / (2 * self.beta)) ** 2)


class PairIPO(tunesmith.DPO):
    """The same, as a loss on pairs."""

    def pair_loss(self, chosen, rejected):
        return (chosen - rejected - 1 / (2 * self.beta)) ** 2


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "own_loss.py").write_text(FILE)
    return path


def stock_logprobs(model, examples):
    """The log-probabilities of each example's trained tokens."""
    found = []
    for example in examples:
        ids, trained = torch.tensor(example.ids), torch.tensor(example.trained[1:]).bool()
        found.append(model(ids[None]).logits[0, :-1].log_softmax(-1)[trained, ids[1:][trained]])
    return found


def gradient_norm(loss, model):
    return torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters()))).item()


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


@pytest.mark.parametrize("options", [{"pack_tokens": 70}, {"path": "plain"}], ids=str)
def test_a_loss_on_tokens_equals_the_stock_models(train, llama, data, told, options):
    whole = {"method": "full", "batch_size": 22, "max_steps": 1, "eval_fraction": 0}
    run = train(objective=Focal(gamma=3), **whole | options)

    model = tiny.load_stock(llama)
    p = torch.cat(stock_logprobs(model, tunesmith.inspect(llama, data, limit=0).examples)).exp()
    loss = -((1 - p) ** 3 * p.log()).mean()
    (step,) = tiny.metrics_of(run.path)
    assert (step["loss"], step["grad_norm"], step["probability"]) == pytest.approx(
        (loss.item(), gradient_norm(loss, model), p.mean().item()), rel=1e-4
    )
    assert step["logged/tokens"] == pytest.approx(1)
    assert step["tokens"] > len(p)
    assert config_of(run.path)["custom_objective"] == "python:Focal(gamma=3)"
    assert run.summary.objective == "Focal"
    assert "Focal" in told.text


@pytest.mark.parametrize(("objective", "pack_tokens"), [(IPO, None), (IPO, 44), (PairIPO, 44)])
def test_a_loss_on_pairs_equals_the_stock_models(train, model, objective, pack_tokens):
    """At the second step, and also where some pairs are too long for a pack."""
    options = OURS | {"max_steps": 2, "batch_size": 6, "checkpoint_every": 1, "beta": 0.3}
    run = train("run", model, pairs(6), objective=objective, pack_tokens=pack_tokens, **options)

    answers = tunesmith.inspect(model, pairs(6), limit=0).examples
    policy = tiny.load_stock(run.path / "checkpoints/step-1/model")
    now, before = (
        torch.stack([one.sum() for one in stock_logprobs(stock, answers)])
        for stock in (policy, tiny.load_stock(model))
    )
    chosen, rejected = (now - before).view(-1, 2).T
    loss = ((chosen - rejected - 1 / 0.6) ** 2).mean()
    step = tiny.metrics_of(run.path)[1]
    assert (step["loss"], step["grad_norm"]) == pytest.approx(
        (loss.item(), gradient_norm(loss, policy)), rel=1e-3
    )


def test_it_resumes_exactly_once_the_same_object_is_given_again(train, stopped):
    focal = Focal()
    folder = stopped(2, objective=focal)
    with pytest.raises(ConfigError, match=r"Give it again, as `objective=Focal\(gamma=2\)`"):
        tunesmith.resume(folder)
    with pytest.raises(ConfigError, match=r"with Focal\(gamma=2\), not with Focal\(gamma=1\)"):
        tunesmith.resume(folder, objective=Focal(1))
    tunesmith.resume(folder, objective=focal)
    tiny.assert_same_run(train(objective=focal, **tiny.STOPPABLE).path, folder)
    assert vars(focal) == {"gamma": 2}


def test_a_file_whose_method_is_misnamed_is_refused(train, file):
    file.write_text(FILE.replace("def loss", "def compute_loss"))
    with pytest.raises(ConfigError, match="Focal overrides no method of SFT"):
        train(objective=f"{file}:Focal")


def test_an_edited_file_is_refused_until_its_hash_is_deleted(stopped, file):
    folder = stopped(2, objective=f"{file}:Focal")
    file.write_text(FILE.replace("** 2", "** 3"))
    with pytest.raises(ConfigError, match=r"Focal has changed(?s:.*)`custom_objective_hash`"):
        tunesmith.resume(folder)
    config = config_of(folder)
    before = config.pop("custom_objective_hash")
    again = tunesmith.train(config=folder / "config.yaml", output=folder.parent / "new")
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert tunesmith.resume(folder).summary.steps == tiny.STOPPABLE["max_steps"]
    after = config_of(folder)["custom_objective_hash"]
    assert before != after == config_of(again.path)["custom_objective_hash"]


def test_an_object_of_the_same_name_with_other_code_is_refused(stopped):
    folder = stopped(2, objective=globals()["Focal"]())

    @dataclass(frozen=True)
    class Focal(tunesmith.SFT):
        gamma: float = 2

        def loss(self, outputs, pack):
            return outputs.cross_entropy()

    with pytest.raises(ConfigError, match=r"The code of Focal\(gamma=2\) has changed"):
        tunesmith.resume(folder, objective=Focal())


def test_a_file_reaches_other_workers_and_an_object_is_refused(train, file, tmp_path):
    with pytest.raises(ConfigError, match=r"cannot reach other workers.\n.*FILE.py:CLASS"):
        train(objective=Focal(), devices=2)
    assert not (tmp_path / "run").exists()
    options = {"rows": tiny.questions(60), "max_steps": 8, "eval_fraction": 0.3, "metric": "loss"}
    together = train("together", objective=f"{file}:Focal", devices=2, **options)
    alone = train("alone", objective=Focal(), **options)
    losses = ([row["loss"] for row in tiny.metrics_of(run.path)] for run in (together, alone))
    assert next(losses) == pytest.approx(next(losses), rel=1e-2)
    assert together.summary.verdict.status == alone.summary.verdict.status == "learned"


def test_a_file_runs_only_for_the_user_who_named_it(stopped, file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = stopped(2, objective="own_loss.py:Focal")
    assert config_of(folder)["custom_objective"] == f"{file}:Focal"
    copy = shutil.copy(folder / "config.yaml", tmp_path / "config.yaml")
    for command in (tunesmith.train, tunesmith.plan):
        with pytest.raises(ConfigError, match=r"custom_objective: .* runs that file"):
            command(config=copy)
    assert tunesmith.resume(folder).summary.objective == "Focal"
    run = tunesmith.train(config=folder / "config.yaml", output="sft", objective="sft")
    assert (run.summary.objective, config_of(run.path)["custom_objective"]) == ("sft", None)


def test_plan_takes_the_rows_and_passes_of_the_objective_that_it_extends(model):
    own, usual = (tunesmith.plan(model, pairs(8), objective=one) for one in (IPO(), "dpo"))
    assert own.seconds == pytest.approx(usual.seconds)
    assert own.trainable_parameters == usual.trainable_parameters


@pytest.mark.parametrize(
    ("loss", "problem"),
    [
        (lambda logprobs: -logprobs, r"The loss of Own has the shape \[\d+\]"),
        (lambda logprobs: -logprobs.sum().item(), "is a float, not a tensor"),
        (lambda logprobs: -logprobs.sum().detach(), "has no gradient"),
        (lambda logprobs: -logprobs.mean(), "The loss of Own is not a sum"),
        (
            lambda logprobs: tunesmith.Loss(-logprobs.sum(), {"p": logprobs.exp().mean()}),
            "The metric 'p' of Own is not a sum",
        ),
    ],
)
def test_a_loss_that_would_train_wrongly_is_an_error(train, loss, problem):
    class Own(tunesmith.Objective):
        def loss(self, outputs, pack):
            return loss(outputs.logprobs())

    with pytest.raises(ConfigError, match=problem):
        train(objective=Own(), eval_fraction=0)


def test_a_pair_loss_that_is_reduced_is_an_error(train, model):
    class Own(PairIPO):
        def pair_loss(self, chosen, rejected):
            return super().pair_loss(chosen, rejected).mean()

    with pytest.raises(ConfigError, match="does not return one loss for each pair"):
        train("run", model, pairs(22), objective=Own())


class Misnamed(tunesmith.SFT):
    def compute_loss(self, outputs, pack):
        return 2 * outputs.cross_entropy()


class WithBeta(PairIPO):
    def __init__(self, beta=0.5):
        self.beta = beta


@pytest.mark.parametrize(
    ("objective", "problem"),
    [
        (len, "len is not an objective"),
        (tunesmith.Objective, "cannot be made: .*loss"),
        (Misnamed, r"Misnamed overrides no method of SFT.*\n.*`loss`"),
        (WithBeta, "WithBeta sets `beta`, which is an option of the run"),
    ],
)
def test_what_is_no_objective_is_refused(train, objective, problem):
    with pytest.raises(ConfigError, match=problem):
        train(objective=objective)
