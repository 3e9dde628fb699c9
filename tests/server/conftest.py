import openai
import pytest

import tunesmith
from tests import tiny
from tests.reports.conftest import browser  # noqa: F401

EXACT = {"precision": "fp32", "device": "cpu"}


@pytest.fixture(scope="session")
def runs(llama, tmp_path_factory):
    """Two adapters of one base, which differ in their layers, rank and kind."""
    folder = tmp_path_factory.mktemp("served")
    usual = {"max_steps": 4, "learning_rate": 0.03, "samples": 0, **EXACT}
    kinds = {
        "first": {"system": "Be brief."},
        "second": {"rank": 2, "dora": True, "target_modules": "v_proj", "train_embeddings": True},
    }
    return [
        tunesmith.train(llama, tiny.questions(12), output=folder / name, **usual | own)
        for name, own in kinds.items()
    ]


@pytest.fixture(scope="module")
def server(runs):
    with tunesmith.serve(runs, block=False, port=0, max_batch=8, **EXACT) as running:
        yield running


@pytest.fixture
def connect():
    return lambda to, key="none": openai.OpenAI(base_url=f"{to.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(server, connect):
    return connect(server)
