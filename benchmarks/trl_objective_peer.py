"""One run of TRL's DPOTrainer or GRPOTrainer with tunesmith's settings. Prints JSON figures."""

import argparse
import json
from pathlib import Path

import stock_only  # noqa: F401
import trl
from datasets import Dataset
from peft import LoraConfig
from tasks import lines
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl_peer import Stopwatch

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
    args = parser.parse_args()
    settings = json.loads(args.settings.read_text())
    memory.keep_freed_pages(True)  # tunesmith's setting helps TRL too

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
    if "reward" in settings:
        from objective_speed import variety

        sampling = {"num_generations": settings["generations"]}
        sampling["max_completion_length"] = settings["max_new_tokens"]
        config = trl.GRPOConfig(**options, **sampling)
        trainer = trl.GRPOTrainer(args=config, reward_funcs=variety, **arguments)
    else:
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**options), **arguments)
    trainer.train()
    peak = memory.peak_resident_bytes()
    trainer.model.save_pretrained(args.output / "adapter")
    print(json.dumps({"train_seconds": stopwatch.seconds, "peak_memory_bytes": peak}))


if __name__ == "__main__":
    main()
