"""Telling a user that a model needs a newer transformers than the installed one."""

from contextlib import suppress

import transformers
from packaging.version import InvalidVersion, Version

UPGRADE = "pip install --upgrade transformers"


def upgrade_for(saved_by: object) -> str | None:
    """The remedy for a model that fails to load, if its config's `transformers_version` is newer.

    A newer version alone is no reason to refuse or warn: most such models load.
    """
    with suppress(InvalidVersion):
        needed = Version(Version(str(saved_by)).base_version)
        if needed > Version(transformers.__version__):
            return (
                f"It was saved by transformers {needed}, and this is {transformers.__version__}. "
                f"Run: {UPGRADE}\nIf another package, such as vLLM, holds transformers back, "
                "give tunesmith an environment of its own."
            )
    return None
