"""What a command prints on stdout: its result as text, or as one JSON object."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tunesmith.reports import terminal
from tunesmith.storage import format_bytes

# For the commands that write files: what follows the path.
_ENDINGS = {
    "teach": ". To train, run the command again without --write-only",
    "prepare": ". Name it as DATA",
    "export": ", and read it back",
}
_UNWRAPPED = ("inspect", "predict", "import-config")  # their lines hold tokens or paths


def show(command: str, result: Any, as_json: bool) -> None:
    """Print what the command's function has returned."""
    if command in ("chat", "serve"):
        return
    if command == "generate":
        _show_reply(result, as_json)
    elif isinstance(result, Path | str):
        _show_files(result, as_json, _ENDINGS[command])
    elif command in ("train", "teach", "resume"):
        _show_run(result, as_json)
    elif as_json:
        public = {field.name for field in dataclasses.fields(result) if field.repr}
        print(json.dumps({k: v for k, v in dataclasses.asdict(result).items() if k in public}))
    elif command == "plan":
        from tunesmith.reports.plan import show_plan

        terminal.show(show_plan(result))
    elif command == "evaluate":
        from tunesmith.reports.outcome import show_evaluation

        terminal.show(show_evaluation(result))
    else:
        terminal.show(result, soft_wrap=command in _UNWRAPPED)


def _show_reply(reply: Any, as_json: bool) -> None:
    from tunesmith.reports import conversation

    if as_json:
        print(json.dumps({"text": reply.text, "stopped": reply.stopped}))
    else:
        print(flush=True)  # the text has been streamed
    conversation.warn_if_cut(reply)


def _show_files(output: Path | str, as_json: bool, ending: str) -> None:
    if isinstance(output, str):  # a URL
        print(json.dumps({"output": output}) if as_json else f"Wrote {terminal.one_line(output)}.")
        return
    paths = sorted(output.iterdir()) if output.is_dir() else [output]
    names, size = [path.name for path in paths], sum(path.stat().st_size for path in paths)
    if as_json:
        print(json.dumps({"output": str(output), "files": names, "bytes": size}))
    else:
        print(f"Wrote {terminal.one_line(output)} ({format_bytes(size)}){ending}.")


def _show_run(run: Any, as_json: bool) -> None:
    from tunesmith import distributed
    from tunesmith.reports import outcome

    if distributed.follows():
        return
    if as_json:
        print(json.dumps({"output": run.output, **dataclasses.asdict(run.summary)}))
    else:
        print(outcome.describe(run.summary, run.path))
