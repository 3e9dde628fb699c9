"""Tiny tokenizers and random models, and the stock computations that tests compare with."""

import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.tokenize.tokenizer import Tokenizer as OurTokenizer
from tunesmith.ops.sequence import TokenSequence

VOCABULARY = 448
WINDOW = 6
SHARED = Path(__file__).parents[2] / "shared" / "data"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "system user assistant User Assistant What is the capital of the moon? The answer is four.",
    "Who wrote this song, and where does the river run?\n\n\nIt runs to the sea.\n\n",
    "def f(x):\n    return x + 12\n\n\n# the end of something",
] * 3
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, **ALTERNATING},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
    | ALTERNATING,
    "gemma3_text": {"head_dim": 8, **ALTERNATING},
    "phi3": {"sliding_window": WINDOW, "resid_pdrop": 0.3},
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4, "sliding_window": WINDOW, **EXPERTS},
    "cohere": {"logit_scale": 0.25},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, **EXPERTS, **ALTERNATING},
}
STOPPABLE = {"max_steps": 20, "eval_every": 4, "eval_fraction": 0.1, "pack_tokens": 70}
HYBRID = {"layer_types": ["conv", "full_attention"]}  # for lfm2


def config_of(family, **changes):
    values = COMMON | FAMILIES.get(family, {}) | changes
    if family == "gpt2":
        del values["num_key_value_heads"], values["intermediate_size"]
    return transformers.AutoConfig.for_model(family, **values)


def random_model(family, **changes):
    torch.manual_seed(0)
    config = config_of(family, **changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_tokenizer(folder, template=CHATML, *, kind="bytes", start=False, extra=(), eos="</s>"):
    """`bytes` is built as GPT-2's is, and `pieces` and `legacy` as Llama 2's is and was."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind != "bytes"))
    trainer = {"special_tokens": SPECIAL, "show_progress": False}
    if kind == "bytes":
        split = pre_tokenizers.ByteLevel(add_prefix_space=False)
        digits = pre_tokenizers.Digits(individual_digits=True)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, split])
        tokenizer.decoder = decoders.ByteLevel()
        trainer |= {"vocab_size": 340, "initial_alphabet": split.alphabet()}
        tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(**trainer))
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=120, **trainer))
        spec = json.loads(tokenizer.to_str())
        vocabulary = spec["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        if kind == "legacy":
            tokenizer.pre_tokenizer = None
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
    tokenizer.add_special_tokens(list(extra))
    if start:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token=eos, chat_template=template
    ).save_pretrained(folder)
    return folder


def save_model(folder, family="llama", template=CHATML, dtype=torch.float32, **changes):
    random_model(family, **changes).to(dtype).save_pretrained(folder)
    return save_tokenizer(folder, template)


def chat_of(folder, rows=100_000):
    return ChatFormat(OurTokenizer(Path(folder), rows))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def require(package, version, reason):
    """Skip a test that `make test-lowest` cannot pass through no fault of ours."""
    if Version(metadata.version(package)) < Version(version):
        pytest.skip(f"an older {package} {reason}")


def link(path, target):
    """Make a symbolic link, or skip the test where that is not possible, as often on Windows."""
    with suppress(OSError):
        path.symlink_to(target, target_is_directory=Path(target).is_dir())
    if not path.is_symlink():
        pytest.skip("this system makes no symbolic links")


def questions(count):
    """Of uneven lengths, and all different."""
    return [
        {
            "question": f"What is {n} of the river{' run' * (n % 4)}?",
            "answer": f"{n * 7}" + " sea" * (n % 5),
        }
        for n in range(count)
    ]


def tickets(count, classes=("sea", "moon", "river run")):
    """Labelled texts, all different, whose last word gives their class away."""
    cues = ["song", "four", "capital", "end", "something"]
    return [
        {"text": f"What is {n} of the {cues[n % len(classes)]}", "label": classes[n % len(classes)]}
        for n in range(count)
    ]


def sequence(ids, context=1):
    return TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) >= context)


def sequences():
    """Longer than the window. Prefixes are shared in prompts and in answers, and one is whole."""
    a, b, c = np.random.default_rng(1).integers(4, 300, (3, 30)).tolist()
    return [
        sequence(a, 10),
        sequence(a[:20] + b[:5], 12),
        sequence(a[:20] + b[:5], 22),
        sequence(a[:15], 3),
        sequence(a[:2] + c, 9),
        sequence(b[:14], 13),
    ]


def stock_loss(model, rows):
    """The mean over trained tokens, by the model's own loss on one sequence at a time."""
    total = 0
    for row in rows:
        ids, trained = torch.tensor(np.array([row.ids]), dtype=torch.long), np.array([row.trained])
        labels = ids.masked_fill(torch.tensor(trained == 0), -100)
        total += model(input_ids=ids, labels=labels, use_cache=False).loss * int(trained.sum())
    return total / sum(int(np.sum(row.trained)) for row in rows)


def load_stock(folder, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def logits_of(model, length=40):
    return model(input_ids=torch.arange(5, 5 + length)[None]).logits.float()


def weights_of(run):
    files = [*Path(run).glob("adapter/*.safetensors"), *Path(run).glob("model/*.safetensors")]
    assert files
    return dict(sorted(item for file in files for item in load_file(file).items()))


def metrics_of(run, timed=False):
    """Without the speeds, which no two runs share, unless they are asked for."""
    rows = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    speeds = () if timed else ("tokens_per_second", "matmul_share")
    return [{key: value for key, value in row.items() if key not in speeds} for row in rows]


def assert_same_run(first, second):
    """Bit for bit."""
    assert metrics_of(first) == metrics_of(second)
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


def assert_close_runs(first, second, tolerance=2e-3):
    for a, b in zip(metrics_of(first), metrics_of(second), strict=True):
        assert a == pytest.approx(b, rel=tolerance)
    ours, theirs = (
        torch.cat([w.flatten() for w in weights_of(r).values()]) for r in (first, second)
    )
    assert (ours - theirs).norm() < tolerance * theirs.norm()
