"""One run of TRL's DPO, KTO or GRPO trainer with tunesmith's settings. Prints JSON figures."""

import argparse
import json
import time
from pathlib import Path

import stock_only  # noqa: F401
import trl
from datasets import Dataset
from peft import LoraConfig
from peft.helpers import disable_input_dtype_casting
from tasks import lines
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl_peer import NO_INPUT_CAST, Stopwatch

from tunesmith.backends import memory
from tunesmith.backends.devices import DTYPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", type=Path)
    parser.add_argument("-o", dest="output", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=1, help="pairs or replies in one forward pass")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--no-input-cast", action="store_true", help=NO_INPUT_CAST)
    args = parser.parse_args()
    settings = json.loads(args.settings.read_text())
    memory.keep_freed_pages(True)  # tunesmith's setting helps TRL too
    objective = "GRPO" if "reward" in settings else settings.get("objective", "dpo").upper()
    # TRL imports a trainer when it is first named, which must be before the clock starts.
    trainer_class = getattr(trl, f"{objective}Trainer")
    config_class = getattr(trl, f"{objective}Config")
    started = time.monotonic()

    in_a_step = settings["batch_size"] * settings.get("generations", 1)
    options = {
        "output_dir": args.output,
        "per_device_train_batch_size": args.batch,
        "gradient_accumulation_steps": in_a_step // args.batch,
        "gradient_checkpointing": False,
        "num_train_epochs": settings["epochs"],
        "learning_rate": settings["learning_rate"],
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.05,
        "bf16": args.precision == "bf16",
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    stopwatch = Stopwatch()
    arguments = {
        "model": AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.precision]),
        "train_dataset": Dataset.from_list(lines(args.data)),
        "processing_class": AutoTokenizer.from_pretrained(args.model),
        "peft_config": LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        "callbacks": [stopwatch],
    }
    if objective == "GRPO":
        from objective_speed import variety

        options["num_generations"] = settings["generations"]
        options["max_completion_length"] = settings["max_new_tokens"]
        arguments["reward_funcs"] = variety
    trainer = trainer_class(args=config_class(**options), **arguments)
    with disable_input_dtype_casting(trainer.model, active=args.no_input_cast):
        trainer.train()
    peak = memory.peak_resident_bytes()
    trainer.model.save_pretrained(args.output / "adapter")
    figures = {"train_seconds": stopwatch.seconds, "peak_memory_bytes": peak}
    print(json.dumps(figures | {"seconds": time.monotonic() - started}))


if __name__ == "__main__":
    main()
