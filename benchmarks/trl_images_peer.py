"""One run of TRL's SFTTrainer on rows with images, from a given adapter. Prints JSON figures."""

import argparse
import json
import time
from pathlib import Path

import stock_only  # noqa: F401
from datasets import Dataset, Image, List
from peft import PeftModel
from peft.helpers import disable_input_dtype_casting
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer
from trl_peer import NO_INPUT_CAST, Stopwatch

from tunesmith.backends import memory
from tunesmith.backends.devices import DTYPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", type=Path)
    parser.add_argument("-o", dest="output", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=1, help="examples in one forward pass")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--no-input-cast", action="store_true", help=NO_INPUT_CAST)
    args, started = parser.parse_args(), time.monotonic()
    settings, stopwatch = json.loads(args.settings.read_text()), Stopwatch()
    memory.keep_freed_pages(True)  # tunesmith's setting helps TRL too

    rows = []
    for row in map(json.loads, args.data.read_text().splitlines()):
        question, answer = row["messages"]
        question["content"] = question["content"].removeprefix("<image>")
        rows.append({"prompt": [question], "completion": [answer], "images": row["images"]})
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=DTYPES[args.precision])
    processor = AutoProcessor.from_pretrained(args.model)
    processor.image_processor.size = {"longest_edge": settings["max_image_size"]}
    trainer = SFTTrainer(
        PeftModel.from_pretrained(model, settings["initial_adapter"], is_trainable=True),
        SFTConfig(
            output_dir=args.output,
            per_device_train_batch_size=args.batch,
            gradient_accumulation_steps=settings["batch_size"] // args.batch,
            gradient_checkpointing=False,
            num_train_epochs=settings["epochs"],
            learning_rate=settings["learning_rate"],
            lr_scheduler_type=settings["schedule"],
            max_length=None,
            train_sampling_strategy="sequential",
            bf16=args.precision == "bf16",
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=Dataset.from_list(rows).cast_column("images", List(Image())),
        processing_class=processor,
        callbacks=[stopwatch],
    )
    with disable_input_dtype_casting(trainer.model, active=args.no_input_cast):
        trainer.train()
    peak = memory.peak_resident_bytes()
    trainer.model.save_pretrained(args.output / "adapter")
    figures = {"train_seconds": stopwatch.seconds, "peak_memory_bytes": peak}
    print(json.dumps(figures | {"seconds": time.monotonic() - started}))


if __name__ == "__main__":
    main()
