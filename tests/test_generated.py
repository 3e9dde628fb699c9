import pytest

import tunesmith
from scripts.generate import GENERATED, ROOT
from tunesmith.cli.flags import OPTIONS, flag_fields
from tunesmith.shell import as_flag


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_file_is_up_to_date(name):
    stored = (ROOT / name).read_text(encoding="utf-8")
    assert stored == GENERATED[name](), "Run `python -m scripts.generate`."


def test_the_python_reference_has_every_public_name():
    page = (ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
    assert [name for name in tunesmith.__all__ if f"`{name}`" not in page] == ["__version__"]


def test_the_options_reference_has_every_option():
    page = (ROOT / "docs/reference/options.md").read_text(encoding="utf-8")
    flags = {as_flag(name) for command in OPTIONS for name in flag_fields(command)}
    assert [flag for flag in flags if f"| `{flag}`" not in page] == []
