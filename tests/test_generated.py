import pytest

from scripts.generate import GENERATED, ROOT


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_file_is_up_to_date(name):
    stored = (ROOT / name).read_text(encoding="utf-8")
    assert stored == GENERATED[name](), "Run `python -m scripts.generate`."
