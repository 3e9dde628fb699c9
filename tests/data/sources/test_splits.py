"""What a dataset says of itself is heeded: its validation split, and the names of its classes."""

import json

import datasets
import pytest
import yaml

import tunesmith
from tests import tiny
from tests.data.remedies import trained
from tunesmith.config import Settings
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers.columnar import class_features, with_class_names
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Notice
from tunesmith.data.sources.find import find_run_sources

ROWS = tiny.questions(12)
SPLITS = {"train": ROWS[:8], "validation": ROWS[8:10], "test": ROWS[10:]}


def dataset(_):
    return datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in SPLITS.items()})


def saved(path):
    dataset(path).save_to_disk(path)
    return path


def folder(path):
    path.mkdir()
    for name, rows in SPLITS.items():
        tiny.write_rows(path / f"{name}.jsonl", rows)
    return path


def one_file(path):
    (path := path.with_suffix(".json")).write_text(json.dumps(SPLITS))
    return path


def stream(path):
    return datasets.IterableDatasetDict(
        {k: v.to_iterable_dataset() for k, v in dataset(path).items()}
    )


def read(data, eval_data=None, **options):
    """The rows that are trained, those held out, and the notices."""
    asked = Settings.parse(options)
    *sides, _ = find_run_sources(data, eval_data, asked)
    found = [[r for s in side for r in s.read(RowFormats(asked.reading).hints)] for side in sides]
    notices = [r for side in found for r in side if isinstance(r, Notice)]
    return *([parsed(r.value) for r in side if r not in notices] for side in found), notices


@pytest.mark.parametrize("holder", [dataset, saved, folder, one_file, stream, lambda _: SPLITS])
def test_a_validation_split_is_held_out_and_an_unused_one_is_named(holder, tmp_path):
    data = holder(tmp_path / "set")
    unused = "its split {0!r} is not used. To measure on it, add --eval-split {0}".format
    assert read(data) == (ROWS[:8], ROWS[8:10], [unused("test")])
    assert read(data, eval_split="test") == (ROWS[:8], ROWS[10:], [unused("validation")])
    for options, held_out in [({"eval_fraction": 0}, []), ({"eval_data": ROWS[:1]}, ROWS[:1])]:
        *rows, notices = read(data, **options)
        assert (rows, {*notices}) == ([ROWS[:8], held_out], {unused("validation"), unused("test")})


def test_a_split_is_never_both_trained_and_held_out(tmp_path):
    assert read({"validation": ROWS}) == (ROWS, [], [])
    assert read(dataset(None), split="validation")[:2] == (ROWS[8:10], [])
    (data := folder(tmp_path / "set")).joinpath("validation.jsonl").rename(data / "dev.jsonl")
    tiny.write_rows(data / "dev_tools.jsonl", ROWS[:1])
    assert read(data)[:2] == (ROWS[:1] + ROWS[:8], ROWS[8:10])


def test_a_run_is_judged_on_the_validation_split_and_its_config_says_so(train, tmp_path):
    data = tmp_path / "set.json"
    data.write_text(json.dumps({name: SPLITS[name] for name in ("train", "validation")}))
    run = train(rows=data, max_steps=1, eval_fraction=None)
    assert run.summary.eval_loss_after == pytest.approx(run.evaluate(ROWS[8:10]).loss, rel=1e-4)
    assert yaml.safe_load((run.path / "config.yaml").read_text())["eval_split"] == "validation"


LABELS = datasets.ClassLabel(names=["calm", "rough"])


@pytest.mark.parametrize("holder", ["object", "cast", "saved", "parquet", "stream"])
def test_a_class_label_trains_as_its_name(llama, tmp_path, holder):
    rows = {"text": ["A gale", "No wind"], "label": [1, 0]}
    features = datasets.Features(text=datasets.Value("string"), label=LABELS)
    data = datasets.Dataset.from_dict(rows, features)
    if holder == "cast":
        data = datasets.Dataset.from_dict(rows).cast_column("label", LABELS)
    elif holder == "saved":
        data.save_to_disk(data := tmp_path / "saved")
    elif holder == "parquet":
        data.to_parquet(data := tmp_path / "rows.parquet")
    elif holder == "stream":
        data = data.to_iterable_dataset()
    named = [{"text": "A gale", "label": "rough"}, {"text": "No wind", "label": "calm"}]
    assert trained(tunesmith.inspect(llama, data)) == trained(tunesmith.inspect(llama, named))


def test_class_labels_are_named_at_any_depth_and_minus_one_is_no_label():
    features = datasets.Features(one=LABELS, many=[LABELS], inner={"sea": LABELS}, other=LABELS)
    row = {"one": -1, "many": [1, 0], "inner": {"sea": 1}, "other": None, "count": 1}
    assert with_class_names(row, class_features(features.arrow_schema)) == row | {
        "one": None,
        "many": ["rough", "calm"],
        "inner": {"sea": "rough"},
    }
