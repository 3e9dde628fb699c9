"""One run of TRL's SFTTrainer with tunesmith's settings. Prints its figures as JSON."""

import argparse
import json
import time
from pathlib import Path

import stock_only  # noqa: F401
import torch
from datasets import Dataset
from peft import LoraConfig
from peft.helpers import disable_input_dtype_casting
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
)
from trl import SFTConfig, SFTTrainer

from tunesmith.backends import BACKENDS, memory
from tunesmith.backends.devices import DTYPES

NO_INPUT_CAST = "skip PEFT's cast of each LoRA input to fp32, which autocast to bf16 only undoes"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


class Stopwatch(TrainerCallback):
    """From the first batch to the last update, as tunesmith's `train_seconds`."""

    began = first = None

    def on_step_begin(self, *args, **kwargs):
        self.began = self.began or time.monotonic()

    def on_optimizer_step(self, *args, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds = time.monotonic() - self.began
        self.first = self.first or self.seconds


def with_experts(model: str, settings: dict) -> dict:
    """tunesmith's targets in a Qwen mixture: no router, and a token's experts share the rank."""
    shares = AutoConfig.from_pretrained(model).num_experts_per_tok
    return {
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "target_parameters": EXPERTS,
        "rank_pattern": dict.fromkeys(EXPERTS, settings["rank"] // shares),
        "alpha_pattern": dict.fromkeys(EXPERTS, settings["alpha"] / shares),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", type=Path)
    parser.add_argument("-o", dest="output", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=1, help="examples in one forward pass")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--padding-free", action="store_true")
    parser.add_argument("--return-pages", action="store_true", help="slower, in less memory")
    parser.add_argument("--no-input-cast", action="store_true", help=NO_INPUT_CAST)
    parser.add_argument("--nf4", action="store_true", help="QLoRA, by bitsandbytes")
    parser.add_argument("--experts", choices=["grouped_mm", "eager"], help="adapt a mixture's too")
    parser.add_argument("--save-checkpoint", action="store_true", help="after the last step")
    parser.add_argument("--resume", help="a checkpoint's folder")
    args, started = parser.parse_args(), time.monotonic()
    settings = json.loads(args.settings.read_text())
    memory.keep_freed_pages(not args.return_pages)  # both of tunesmith's settings help TRL too

    stopwatch, is_lora = Stopwatch(), settings.get("method", "lora") == "lora"
    targets = (
        with_experts(args.model, settings) if args.experts else {"target_modules": "all-linear"}
    )
    lora = LoraConfig(
        r=settings["rank"], lora_alpha=settings["alpha"], task_type="CAUSAL_LM", **targets
    )
    loading = {"dtype": DTYPES[settings["precision"]]}
    if args.experts:
        loading["experts_implementation"] = args.experts
    if args.nf4:
        loading["device_map"] = settings["device"]
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=loading["dtype"]
        )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(args.model, **loading),
        SFTConfig(
            output_dir=args.output,
            per_device_train_batch_size=args.batch,
            gradient_accumulation_steps=settings["batch_size"] // args.batch,
            gradient_checkpointing=args.checkpointing,
            padding_free=args.padding_free,
            num_train_epochs=settings["epochs"],
            learning_rate=settings["learning_rate"],
            lr_scheduler_type=settings["schedule"],
            max_length=None if args.padding_free else settings["max_length"],
            train_sampling_strategy="sequential",
            bf16=settings["precision"] == "bf16",
            use_cpu=settings["device"] == "cpu",
            save_strategy="steps" if args.save_checkpoint else "no",
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=Dataset.from_list(list(map(json.loads, args.data.read_text().splitlines()))),
        processing_class=PreTrainedTokenizerFast.from_pretrained(args.model),
        peft_config=lora if is_lora else None,
        callbacks=[stopwatch],
    )
    with disable_input_dtype_casting(trainer.model, active=args.no_input_cast):
        trainer.train(resume_from_checkpoint=args.resume)
    figures = {
        "tokens": sum(map(len, trainer.train_dataset["input_ids"])),
        "began": stopwatch.began,
        "train_seconds": stopwatch.seconds,
        "later_seconds": stopwatch.seconds - stopwatch.first,
        "peak_memory_bytes": BACKENDS[settings["device"]].peak_bytes(),
    }
    trainer.model.save_pretrained(args.output / ("adapter" if is_lora else "model"))
    print(json.dumps(figures | {"seconds": time.monotonic() - started}))


if __name__ == "__main__":
    main()
