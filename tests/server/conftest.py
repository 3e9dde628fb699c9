from contextlib import ExitStack
from functools import cache

import openai
import pytest
from transformers import AutoTokenizer

import tunesmith
from tests import tiny
from tests.data.chat.test_templates import MARKERS, STOCK
from tests.reports.conftest import browser  # noqa: F401
from tunesmith.inference import generator, sampling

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


@pytest.fixture(scope="session")
def connect():
    return lambda to, key="none": openai.OpenAI(base_url=f"{to.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(server, connect):
    return connect(server)


class Actor:
    """A real server of a tiny model with a real template. Its logits can be told what to favour."""

    def __init__(self, folder, server, client):
        self.folder, self.server, self.client = folder, server, client
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.script = None
        self.prompt = ""  # of the last reply

    def says(self, text):
        self.script = self.tokenizer.encode(text, add_special_tokens=False)

    def advance(self, tickets, logits):
        for row, ticket in zip(logits, tickets, strict=True):
            self.prompt = self.tokenizer.decode(ticket.request.ids)
            if self.script is not None:
                ids = [*self.script, ticket.request.stops[0]]
                row[ids[min(len(ticket.ids), len(ids) - 1)]] += 100
        return sampling.advance(tickets, logits)

    def rendered(self, messages, **options):
        """The prompt that transformers writes."""
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)


@pytest.fixture(scope="module")
def actors(tmp_path_factory, connect):
    @cache
    def actor(name):
        folder, template = tmp_path_factory.mktemp(name), STOCK.get(name, tiny.CHATML)
        marks = {*MARKERS.findall(template), '<|"|>', "<|tool_response>"}
        end = {"gptoss": "<|return|>", "gemma4": "<turn|>"}.get(name, "</s>")
        tiny.save_model(folder, max_position_embeddings=4096)
        tiny.save_tokenizer(folder, template, extra=sorted(marks), eos=end)
        server = stack.enter_context(tunesmith.serve(folder, block=False, port=0, **EXACT))
        return Actor(folder, server, connect(server))

    with ExitStack() as stack:
        yield actor


@pytest.fixture
def cast(actors, monkeypatch):
    """Gives the Actor for one of TRL's templates, or for "chatml", which has no tools."""

    def actor(name):
        monkeypatch.setattr(generator, "advance", actors(name).advance)
        actors(name).script = None
        return actors(name)

    return actor
