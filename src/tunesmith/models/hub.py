"""Downloading a model's files from the Hugging Face Hub, and explaining why that failed."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub
from huggingface_hub.utils.tqdm import disable_progress_bars

from tunesmith import storage
from tunesmith.errors import ModelError, gist

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_FAILURES = (hub.HFValidationError, hub.HTTPError, OSError)  # type: ignore[attr-defined]


def download(hub_id: str, revision: str | None, names: list[str]) -> Path:
    """Download the files that match `names`, and return their folder in the Hub's cache."""
    cache = huggingface_hub.constants.HF_HUB_CACHE
    is_large = any(name.endswith((".safetensors", ".bin")) for name in names)
    bars = nullcontext() if is_large else disable_progress_bars()
    is_first = names is SMALL_FILES
    nested = ["*/*"] if is_first else None  # a pattern's * also matches a slash
    try:
        with bars, storage.explained(cache, "or point HF_HOME at another folder"):
            commit = revision
            if is_first:  # a caching mirror may describe another commit than the one that it serves
                with suppress(*_FAILURES):  # the download below fails too, and is explained
                    config = huggingface_hub.hf_hub_download(hub_id, "config.json", revision=commit)
                    commit = Path(config).parent.name
            folder = huggingface_hub.snapshot_download(
                hub_id, revision=commit, allow_patterns=names, ignore_patterns=nested
            )
        return Path(folder)
    except _FAILURES as error:
        if isinstance(error, hub.IncompleteSnapshotError) and is_first:
            return Path(error.snapshot_path)  # offline, with just the files that transformers took
        raise _explained(hub_id, revision, error) from None


def listing(hub_id: str, commit: str) -> list[str] | None:
    """The files that `download` saw in the repository, or None if it has only run offline."""
    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(hub_id, revision=commit)]
    except hub.CachedRepoTreeNotFoundError:
        return None


def _explained(hub_id: str, revision: str | None, error: BaseException) -> ModelError:
    if isinstance(error, hub.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, hub.HfHubHTTPError) else None
    has_token = bool(huggingface_hub.get_token())
    # A token in the environment overrides the one from a login.
    log_in = "set HF_TOKEN to" if os.environ.get("HF_TOKEN") else "run `hf auth login --force` with"
    if status == 401 and has_token:  # a valid token gets 403 or 404 instead
        return ModelError(
            f"{hub_id}: the Hugging Face Hub does not accept your token (401).",
            f"It is mistyped, expired or revoked: {log_in} a new one from "
            "https://huggingface.co/settings/tokens.",
        )
    if isinstance(error, hub.GatedRepoError):
        return ModelError(
            f"{hub_id} is gated, and you have not been given access.",
            f"Accept its terms at https://huggingface.co/{hub_id}, then {log_in} a token "
            "of that account.",
        )
    if isinstance(error, hub.RevisionNotFoundError):
        return ModelError(f"{hub_id} has no revision {revision!r}.", "Check --revision.")
    if status == 403:
        said = getattr(error, "server_message", None) or "no reason given"
        return ModelError(
            f"{hub_id}: the Hugging Face Hub forbids reading it (403: {said.rstrip('.')}).",
            f"Check any proxy's rules, and {log_in} a token that may read this repository. "
            "A fine-grained token needs its own permission for gated ones.",
        )
    if status == 429:
        return ModelError(
            f"{hub_id}: the Hugging Face Hub is limiting your requests (429).",
            "Wait a few minutes and try again; what has been downloaded is kept."
            + ("" if has_token else " The limit is higher after `hf auth login`."),
        )
    if status in (401, 404) or isinstance(error, hub.HFValidationError):
        return ModelError(
            f"{hub_id}: no such folder here, and no such model on the Hugging Face Hub.",
            "Check the spelling: a Hub id has the form owner/name. For a private model, "
            f"{log_in} a token that may read it.",
        )
    if isinstance(error, hub.OfflineModeIsEnabled):
        return ModelError(
            f"{hub_id}: no such folder here, and it is not all in the Hub's cache.",
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it, or name its folder.",
        )
    return ModelError(
        f"{hub_id}: no such folder here, and the Hub cannot be reached ({gist(error)}).",
        "Check the connection and try again, or download the model and name its folder.",
    )
