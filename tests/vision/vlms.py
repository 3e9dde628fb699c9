"""Tiny random vision-language models with their own stock processors, and rows for them."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests import families, tiny

TOWER = families.ENCODER | {"num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"initializer_range": 0.2}
TILED = TOWER | {"image_size": 32, "patch_size": 8}
QWEN_TOWER = families.QWEN_ENCODER["vision_config"] | {"depth": 2, "patch_size": 4}
QWEN_TOWER |= {"initializer_range": 0.2}
GEMMA4_TOWER = families.GEMMA4_ENCODER["vision_config"] | {"position_embedding_size": 128}
GEMMA4_TOWER |= {"patch_size": 4, "pooling_kernel_size": 2, "initializer_range": 0.2}

TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
SMOL_MARKS = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
SMOL_MARKS |= {"global_image_token": "<global-img>", "end_token": "<end_of_utterance>"}
SMOL_MARKS |= {f"tile{number}_token": tile for number, tile in enumerate(TILES)}
QWEN_MARKS = {f"{kind}_token": f"<|{kind}_pad|>" for kind in ("image", "video")}
QWEN_MARKS |= {f"vision_{end}_token": f"<|vision_{end}|>" for end in ("start", "end")}
GEMMA_MARKS = {f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi")}
GEMMA4_MARKS = GEMMA_MARKS | {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")}
GEMMA4_MARKS |= {"video_token": "<|video|>"}
MISTRAL_MARKS = {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"}


def template(image):
    return tiny.CHATML.replace(
        "{{ m['content'] }}",
        "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for p in m['content'] %}"
        f"{{{{ '{image}' if p['type'] == 'image' else p['text'] }}}}{{% endfor %}}{{% endif %}}",
    )


def smolvlm(tokenizer, second=False, tile=32):
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": tile}}
    if second:
        parts = transformers.SmolVLMImageProcessor(**sizes), transformers.SmolVLMVideoProcessor()
        return transformers.SmolVLMProcessor(parts[0], tokenizer, parts[1], image_seq_len=4)
    return transformers.Idefics3Processor(pillow_only("Idefics3", **sizes), tokenizer, 4)


def qwen(tokenizer, kind="Qwen3VL"):
    size = {"shortest_edge": 16 * 16, "longest_edge": 80 * 80}
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size=size)
    videos = transformers.Qwen2VLVideoProcessor()
    return getattr(transformers, f"{kind}Processor")(images, tokenizer, videos)


def gemma3(tokenizer):
    images = pillow_only("Gemma3", size={"height": 48, "width": 48})
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)


def gemma4(tokenizer):
    images = transformers.Gemma4ImageProcessor(
        patch_size=4, pooling_kernel_size=2, max_soft_tokens=70
    )
    sound, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return transformers.Gemma4Processor(sound, images, tokenizer, videos)


def mistral3(tokenizer):
    images = transformers.PixtralImageProcessor(patch_size=4, size={"longest_edge": 80})
    return transformers.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2)


def pillow_only(family, **settings):
    suffix = "" if find_spec("torchvision") else "Pil"
    return getattr(transformers, f"{family}ImageProcessor{suffix}")(**settings)


def of_qwen(family, tower, kind="Qwen3VL", **changes):
    changes["vision_config"] = QWEN_TOWER | tower
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    return family, changes, QWEN_MARKS, image, lambda tokenizer: qwen(tokenizer, kind)


def of_gemma4(family, **text):
    changes = {"vision_config": GEMMA4_TOWER, "text": text}
    return family, changes, GEMMA4_MARKS, "<image>", gemma4


DEEPSTACK = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
PIXTRAL = TOWER | {"model_type": "pixtral", "head_dim": 8, "patch_size": 4, "image_size": 80}
# For each: its text family, changes to its config, its marks, an image's text, and its processor.
VLMS = {
    "smolvlm": ("smolvlm", {"vision_config": TILED}, SMOL_MARKS, "<image>", smolvlm),
    "smolvlm_one_tile": (
        "smolvlm",
        {"vision_config": TILED | {"image_size": 64, "patch_size": 16, "intermediate_size": 32}},
        SMOL_MARKS,
        "<image>",
        lambda tokenizer: smolvlm(tokenizer, tile=64),
    ),
    "smolvlm2": (
        "smolvlm",
        {"vision_config": TILED, "model_type": "smolvlm"},
        SMOL_MARKS,
        "<image>",
        lambda tokenizer: smolvlm(tokenizer, second=True),
    ),
    "gemma3": (
        "gemma3",
        {"vision_config": TILED | {"image_size": 48}, "mm_tokens_per_image": 36},
        GEMMA_MARKS,
        "<boi>",
        gemma3,
    ),
    "qwen2_5_vl": of_qwen(
        "qwen2_5_vl", {"window_size": 16, "fullatt_block_indexes": [1]}, "Qwen2_5_VL"
    ),
    "qwen3_vl": of_qwen("qwen3_vl", DEEPSTACK),
    "qwen3_vl_moe": of_qwen(
        "qwen3_vl",
        DEEPSTACK,
        model_type="qwen3_vl_moe",
        text=families.TWO_ROUTES | {"num_experts": 4},
    ),
    "qwen3_5": of_qwen("qwen3_5", {"num_position_embeddings": 16}),
    "qwen3_5_moe": of_qwen("qwen3_5_moe", {"num_position_embeddings": 16}),
    "gemma4": of_gemma4("gemma4", use_bidirectional_attention="vision"),
    "gemma4_e": of_gemma4("gemma4_e"),
    "mistral3": ("mistral3", {"vision_config": PIXTRAL}, MISTRAL_MARKS, "[IMG]", mistral3),
}
WITHOUT_TORCHVISION = ("smolvlm", "smolvlm_one_tile", "gemma3")


def save(name, folder):
    tiny.require("transformers", "5.27", "lacks some of these families")
    if name not in WITHOUT_TORCHVISION and not find_spec("torchvision"):
        pytest.skip("its processor needs torchvision: see `make test-vision`")
    family, changes, marks, image, processor_of = VLMS[name]
    tiny.save_tokenizer(folder, template(image), extra=marks.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=marks, pad_token="</s>"
    )
    processor = processor_of(tokenizer)
    processor.chat_template = tokenizer.chat_template
    processor.save_pretrained(folder)

    changes = changes | {f"{k}_id": tokenizer.convert_tokens_to_ids(v) for k, v in marks.items()}
    text = {"max_position_embeddings": 1024} | changes.pop("text", {})
    families.build(family, changes, **text).save_pretrained(folder)
    return folder


def load(folder):
    """The stock model and processor."""
    return families.load("smolvlm", folder), transformers.AutoProcessor.from_pretrained(folder)


def picture(seed, width=40, height=24):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def chat(*turns):
    """A question is a list of texts and images."""

    def parts(turn):
        return [
            {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
            for x in (turn if isinstance(turn, list) else [turn])
        ]

    return [
        {"role": "assistant" if number % 2 else "user", "content": parts(turn)}
        for number, turn in enumerate(turns)
    ]


def chats():
    """With none, one and two images, wide and tall. Two ask about one, and one has two turns."""
    a, b, c = picture(0), picture(1, 20, 60), picture(2, 50, 50)
    return [
        chat([a, "What is the river?"], "It runs to the sea."),
        chat([a, "What is the moon?"], "four"),
        chat("Who wrote this song?", "The end of something"),
        chat(["Who is", b, "and", c, "?"], "the capital of the moon"),
        chat([c, "Where?"], "The sea", [b, "And this?"], "The answer is four."),
    ]


def rows(count=None):
    if count is None:
        return [{"messages": one} for one in chats()]
    return [
        {"images": [picture(n + k) for k in range(n % 3)]} | row
        for n, row in enumerate(tiny.questions(count))
    ]


def stock_inputs(processor, messages, is_a_prompt=False):
    text = processor.apply_chat_template(messages, add_generation_prompt=is_a_prompt)
    images = [p["image"] for m in messages for p in m["content"] if p["type"] == "image"]
    options = {"images": [images]} if images else {}
    return processor(text=[text], add_special_tokens=False, return_tensors="pt", **options)


def stock_loss(model, processor, conversations):
    """The mean over the answers' tokens, with one chat at a time through the stock code."""
    losses = []
    for messages in conversations:
        inputs = stock_inputs(processor, messages)
        ids, logits = inputs["input_ids"][0], model(**inputs, use_cache=False).logits[0]
        for turn in range(1, len(messages), 2):
            start = stock_inputs(processor, messages[:turn], True)["input_ids"].shape[1]
            end = stock_inputs(processor, messages[: turn + 1])["input_ids"].shape[1] - 1
            scores = logits[start - 1 : end - 1].log_softmax(-1)
            losses.append(-scores.gather(1, ids[start:end, None]))
    return torch.cat(losses).mean()


def stock_reply(model, processor, messages, tokens):
    inputs = stock_inputs(processor, messages, True)
    stops = processor.tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=stops)
    new = ids[0, inputs["input_ids"].shape[1] :].tolist()
    return processor.tokenizer.decode([id_ for id_ in new if id_ not in stops])
