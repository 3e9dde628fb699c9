import pytest
import torch

from tests import tiny
from tunesmith.training.optimizer import Optimizer


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny Llama whose end token is the one that ends a turn, as TRL assumes."""
    folder = tiny.save_model(tmp_path_factory.mktemp("chat"))
    return tiny.save_tokenizer(folder, eos="<|im_end|>")


@pytest.fixture
def gradients(monkeypatch):
    """Fills with all the gradients of each step, end to end in the order of their names."""
    seen, step = [], Optimizer.step

    def record(self, *arguments):
        seen.append(torch.cat([p.grad.flatten() for _, p in sorted(self.parameters.items())]))
        step(self, *arguments)

    monkeypatch.setattr(Optimizer, "step", record)
    return seen
