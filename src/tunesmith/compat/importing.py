"""`import-config`: finding which tool a config is for, converting it, and writing the result."""

from dataclasses import dataclass
from pathlib import Path

import yaml
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from tunesmith import storage
from tunesmith.compat import axolotl, llama_factory, modelzoo
from tunesmith.compat.keys import Conversion, Dropped, Section, Values
from tunesmith.config import FORMAT, Settings, read_yaml
from tunesmith.errors import ConfigError, shell_word


@dataclass(frozen=True, slots=True)
class Imported:
    """The result of `import_config`: the config written, and what was dropped or is missing."""

    output: str
    config: Values
    dropped: list[Dropped]
    missing: list[str]  # what the files do not say, and training needs

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for file, changes in sorted({(one.file, one.changes_result) for one in self.dropped}):
            ending = ", which changes the result:" if changes else ":"
            yield Text(f"Dropped from {_escaped(file)}{ending}", "yellow" if changes else "bold")
            own = (x for x in self.dropped if (x.file, x.changes_result) == (file, changes))
            yield from (Text(f"  {_line(one)}") for one in own)
        yield from (Text(f"Still needed: {what}", "yellow") for what in self.missing)
        check = f"tunesmith plan {shell_word(self.output)}"
        yield Text(f"Wrote {_escaped(self.output)}. Check it with: {check}")


def import_files(paths: list[Path], output: Path, overwrite: bool, as_is: bool) -> Imported:
    """Convert the files of one run into a config, and write it to `output`."""
    if output.exists() and (not overwrite or any(map(output.samefile, filter(Path.exists, paths)))):
        raise ConfigError(f"{output} already exists.", "Name another, or add --overwrite.")
    if not paths:
        raise ConfigError("No file was given.", "Name the other tool's YAML config.")
    found = _converted(paths)
    if not as_is and (stopping := [one for one in found.dropped if one.stops_import]):
        raise ConfigError(
            f"{_escaped(stopping[0].file)}: these keys cannot be honoured, and without them the "
            "model may learn something else:" + "".join(f"\n  {_line(one)}" for one in stopping),
            "To import the rest all the same, add --as-is.",
        )
    values = {key: value for key, value in found.values.items() if value is not None}
    if not values.get("from_scratch"):
        values["preserve"] = 0  # the other tools' loss has no such term
    Settings.parse(values, where=", ".join(map(str, paths)))
    lost = [f"# Not imported: {_line(one)}\n" for one in found.dropped if one.changes_result]
    text = yaml.safe_dump({"format": FORMAT} | values, sort_keys=False, allow_unicode=True)
    with storage.explained(output, "then import again"):
        output.parent.mkdir(parents=True, exist_ok=True)
        storage.write_text(output, "".join(lost) + text)
    return Imported(str(output), values, found.dropped, found.missing)


def _converted(paths: list[Path]) -> Conversion:
    info = next((path for path in paths if path.name == llama_factory.INFO), None)
    files = [Section(str(path), "", read_yaml(path)) for path in paths if path != info]
    if not any("base_model" in file or "model_name_or_path" in file for file in files) and files:
        return modelzoo.convert(files)
    if len(files) != 1:
        raise ConfigError(
            f"Axolotl and LLaMA-Factory have one config for a run, and {len(files)} were given.",
            "Import them one at a time.",
        )
    (file,) = files
    return axolotl.convert(file) if "base_model" in file else llama_factory.convert(file, info)


def _line(dropped: Dropped) -> str:
    return f"{_escaped(dropped.key)}: {_escaped(dropped.reason)}"


def _escaped(text: str) -> str:
    return text if text.isprintable() else repr(text)
