import logging
import sys

import pytest

from tunesmith.runs import run_log


def test_control_characters_reach_the_log_as_text(tmp_path):
    with run_log.keeping() as handler:
        handler.write_to(tmp_path / "run.log")
        logging.getLogger("tunesmith").warning("caf\xe9\x1b[2J\r\x9b.csv\n2030-01-01 INFO Done")
    first, second = (tmp_path / "run.log").read_text("utf-8").splitlines()
    assert first.endswith("caf\xe9" + r"\x1b[2J\r\x9b.csv")
    assert second == "  2030-01-01 INFO Done"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses such a move")
def test_the_log_follows_a_renamed_folder_and_does_not_bring_the_old_one_back(tmp_path):
    (old := tmp_path / "old").mkdir()
    with run_log.keeping() as handler:
        logging.getLogger("tunesmith").warning("before")
        handler.write_to(old / "run.log")
        new = old.rename(tmp_path / "new")
        logging.getLogger("tunesmith").warning("after")
        lines = (new / "run.log").read_text().splitlines()
    assert [line.split()[-1] for line in lines] == ["before", "after"]
    assert not old.exists()
