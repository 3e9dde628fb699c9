from functools import cache

import pytest

from tunesmith.data.chat import rendering

_compiled_once = cache(rendering.compiled.__wrapped__)


@pytest.fixture(autouse=True)
def compile_each_template_once(monkeypatch):
    """Several tests go through all the stock templates, which are more than the product caches."""
    monkeypatch.setattr(rendering, "compiled", _compiled_once)
