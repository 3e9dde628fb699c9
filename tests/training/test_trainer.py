import inspect
import shlex
from pathlib import Path

import pytest
import torch

import tunesmith
from tests import tiny
from tunesmith.cli import main
from tunesmith.errors import Interrupted, ModelError
from tunesmith.training.optimizer import Optimizer
from tunesmith.training.signals import StopSignal

PACKAGE = Path(tunesmith.__file__).parent


def test_the_optimizer_is_at_most_ten_frames_from_the_command(llama, data, tmp_path, monkeypatch):
    step, stacks = Optimizer.step, []

    def noting(self, *arguments):
        ours = [f.function for f in inspect.stack(0) if PACKAGE in Path(f.filename).parents]
        stacks.append(["step", *ours])
        step(self, *arguments)

    monkeypatch.setattr(Optimizer, "step", noting)
    flags = ["--max-steps", "1", "--samples", "0", "--device", "cpu"]
    assert main(["train", str(llama), str(data), "-o", str(tmp_path / "run"), *flags]) == 0
    (frames,) = stacks
    from_the_command = frames[: len(frames) - frames[::-1].index("train")]
    assert len(from_the_command) <= 10, frames
    assert "<lambda>" not in frames


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_where_the_caller_has_turned_gradients_off(train, mode):
    with mode():
        run = train()
        assert not torch.is_grad_enabled()
    tiny.assert_same_run(train("usual").path, run.path)


def test_a_loaded_model_is_refused_with_a_remedy_that_works(train, llama, tmp_path):
    model = tiny.load_stock(llama)
    with pytest.raises(ModelError, match=r"LlamaForCausalLM.*\n.*save_pretrained"):
        train(model=model)
    with pytest.raises(ModelError, match="save_pretrained"):
        tunesmith.generate(model, "Who?")
    model.save_pretrained(tiny.save_tokenizer(tmp_path / "saved"))
    assert train(model=tmp_path / "saved").summary.steps == 4


def test_a_run_of_ours_stands_for_its_folder(train):
    first = train("first", method="full")
    second = train(model=first, eval_fraction=0.1)
    assert second.summary.steps == 4
    assert tunesmith.generate(second, "Who?", max_new_tokens=3) == second.generate(
        "Who?", max_new_tokens=3
    )


def test_the_command_to_go_on_survives_a_shell(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StopSignal, "check_together", lambda self: self.event.set())
        with pytest.raises(Interrupted) as stop:
            train("my run; $(date)")
    program, *arguments = shlex.split(str(stop.value).partition("Go on with: ")[2])
    assert (program, main(arguments)) == ("tunesmith", 0)
