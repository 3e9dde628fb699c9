"""How many of Axolotl's and LLaMA-Factory's example configs import, with the same settings.

python benchmarks/importing.py AXOLOTL_CHECKOUT LLAMA_FACTORY_CHECKOUT

An example counts if it trains by SFT or on preferences, and names no FSDP, DeepSpeed, Ray or
Megatron. What it should come to is worked out here from its YAML, apart from the importer.
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

import yaml

import tunesmith
from tunesmith.config import combine

SEVERAL_GPUS = re.compile(r"fsdp.*|deepspeed|ray_.*|dist_config|\w+_parallel_size")
OTHER_LOSSES = ("reward_model", "process_reward_model", "pretraining_dataset", "diffusion")


def counts(path: Path, theirs: object) -> bool:
    if not isinstance(theirs, dict) or "learning_rate" not in theirs:
        return False
    if any(SEVERAL_GPUS.fullmatch(key) and value for key, value in theirs.items()):
        return False
    if any(map(theirs.get, OTHER_LOSSES)) or re.search("fsdp|megatron", str(path.parts[-2:])):
        return False
    return (theirs.get("rl") or theirs.get("stage") or "sft") in ("sft", "dpo", "orpo", "kto")


def wanted(theirs: dict) -> dict:
    accumulation = theirs.get("gradient_accumulation_steps") or 1
    if "base_model" in theirs:
        batch = theirs.get("batch_size") or theirs["micro_batch_size"] * accumulation
        method = {None: "full", "qlora": "lora"}.get(theirs.get("adapter"), theirs.get("adapter"))
        rank, alpha = theirs.get("lora_r"), theirs.get("lora_alpha")
    else:
        batch = theirs.get("per_device_train_batch_size", 8) * accumulation
        method, rank = theirs.get("finetuning_type", "lora"), theirs.get("lora_rank", 8)
        alpha = theirs.get("lora_alpha", 2 * rank)
    values = {"per_device_batch_size": batch, "learning_rate": float(theirs["learning_rate"])}
    lora = {"rank": rank, "alpha": alpha, "dropout": theirs.get("lora_dropout") or 0}
    return values | {"method": method} | (lora if method == "lora" else {})


def outcome(path: Path, theirs: dict, output: Path, lost: Counter) -> str:
    try:
        imported = tunesmith.import_config(path, output, overwrite=True, as_is=True)
    except tunesmith.TunesmithError as error:
        return f"refused: {error.problem.removeprefix(f'{path}: ')}"
    changing = {re.sub(r"\[\d+\]", "", one.key) for one in imported.dropped if one.changes_result}
    lost.update(changing or ["nothing"])
    ours = combine(output, {})
    differing = [name for name, value in wanted(theirs).items() if getattr(ours, name) != value]
    differing += [key for key in changing if key.startswith(("lora", "pissa", "peft", "relora"))]
    differing += ["data"] * bool(imported.missing)
    if differing:
        return f"differs in {', '.join(differing)}"
    stopping = sorted({re.sub(r"\[\d+\]", "", d.key) for d in imported.dropped if d.stops_import})
    return f"needs --as-is for {', '.join(stopping)}" if stopping else "same"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, nargs="+")
    for checkout in parser.parse_args().checkouts:
        outcomes, lost = Counter(), Counter()
        with tempfile.TemporaryDirectory() as folder:
            for path in sorted((checkout / "examples").rglob("*.y*ml")):
                if counts(path, theirs := yaml.safe_load(path.read_bytes())):
                    outcomes[outcome(path, theirs, Path(folder, "config.yaml"), lost)] += 1
        print(f"{checkout.name}: {outcomes['same']} of {outcomes.total()}")
        print(*(f"  {count} {what}" for what, count in outcomes.most_common()), sep="\n")
        print("  Keys that change the result:", lost.most_common())


if __name__ == "__main__":
    main()
