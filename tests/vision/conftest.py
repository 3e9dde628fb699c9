import pytest

from tests.vision import vlms


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return vlms.save("smolvlm", tmp_path_factory.mktemp("smolvlm"))
