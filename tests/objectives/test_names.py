"""Only the objectives know which objective a run has. The rest reads their traits."""

import ast
import subprocess
import sys
from pathlib import Path
from typing import get_args

import tunesmith
from tunesmith.config.objective import Objective
from tunesmith.objectives import traits

SOURCE = Path(tunesmith.__file__).parent
# The list of choices, and the translations of other tools' configs.
MAY_NAME_ONE = ("objectives/", "compat/", "config/")
NAMES = {objective.name for objective in traits.ALL}
CONSTANTS = {f"traits.{name.upper()}" for name in NAMES}


def asks_which(node):
    """Whether the code compares with an objective, looks one up, or holds a table of them."""
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
    elif isinstance(node, ast.MatchValue):
        operands = [node.value]
    elif isinstance(node, ast.Dict):
        operands = [key for key in node.keys if key]
    elif isinstance(node, ast.Tuple | ast.List | ast.Set):
        operands = node.elts
    else:
        return False
    return any(
        one.value in NAMES
        if isinstance(one, ast.Constant)
        else ast.unparse(one).removesuffix(".name") in CONSTANTS
        for one in operands
    )


def test_nothing_else_asks_which_objective_this_is():
    found = [
        f"{name}:{node.lineno}: {ast.unparse(node)}"
        for file in SOURCE.rglob("*.py")
        if not (name := file.relative_to(SOURCE).as_posix()).startswith(MAY_NAME_ONE)
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if asks_which(node)
    ]
    assert not found


def test_no_page_asks_either():
    pages = {file.name: file.read_text("utf-8") for file in SOURCE.rglob("*.html")}
    assert not [page for page, text in pages.items() if any(f'"{n}"' in text for n in NAMES)]


def test_the_option_offers_every_objective():
    assert set(get_args(Objective)) == NAMES


def test_the_traits_need_no_torch():
    code = "import sys, tunesmith.objectives.traits; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
