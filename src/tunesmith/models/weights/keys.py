"""The names of stored tensors, and what it means when they do not match a model's."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tunesmith.errors import ModelError
from tunesmith.models import structure
from tunesmith.models.build import upgrade_for
from tunesmith.models.sources import summarize

# What torch.compile, DDP, FSDP and gradient checkpointing add to the names in a state dict.
_WRAPPERS = re.compile(
    r"^((_orig_mod|module)\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
# Constants that older releases of transformers saved, and that the model now computes.
_OLD_BUFFERS = r"\.(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$"
_MTP_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")

Shape = tuple[int, ...]


def unwrapped(key: str) -> str:
    """A tensor's name as it would be had the model been unwrapped before it was saved."""
    return _WRAPPERS.sub("", key)


def is_an_old_buffer(name: str) -> bool:
    """Whether a stored tensor is a constant that the model now computes."""
    return bool(re.search(_OLD_BUFFERS, name))


def worth_a_notice(unused: Iterable[str], skeleton: Any) -> list[str]:
    """Those of the `unused` tensors that are neither buffers nor dropped by the model's class."""
    buffers = {name for name, _ in skeleton.named_buffers()}
    harmless = re.compile("|".join([_OLD_BUFFERS, *skeleton._keys_to_ignore_on_load_unexpected]))
    return [name for name in unused if name not in buffers and not harmless.search(name)]


def of_the_decoder(unused: Sequence[str], skeleton: Any) -> list[str]:
    """Those of the `unused` tensors without which the model is not the one that was saved.

    They are weights in or after the decoder's layers, or in a module that the model has. Another
    head, an encoder, or a layer that predicts further tokens (MTP) changes no reply.
    """
    if not unused:
        return []
    modules, layers = dict(skeleton.named_modules()), structure.decoder_layers(skeleton)
    stack = next(name for name in modules if modules[name] is layers[0]).removesuffix("0")
    text = skeleton.config.get_text_config(decoder=True)
    further = max(getattr(text, name, None) or 0 for name in _MTP_LAYERS)
    mtp = tuple(f"{stack}{len(layers) + n}." for n in range(further))
    return [
        name
        for name in unused
        if name.endswith((".weight", ".bias")) and not name.startswith(mtp)
        if name.startswith(stack) or name.rpartition(".")[0] in modules
    ]


def left_out(model: str, names: Sequence[str]) -> ModelError:
    """The error for weights of the decoder that config.json has no place for."""
    return ModelError(
        f"{model}: config.json does not use {summarize(names)}, which its files hold, so it "
        "describes another model than the one that was saved.",
        "Use the config.json that was saved with these weights. To leave them out on purpose, load "
        "the model with transformers, and name the folder that `save_pretrained` then writes.",
    )


def mismatch(
    model: str,
    skeleton: Any,
    misshapen: Mapping[str, Shape],
    missing: Sequence[str],
    unused: Sequence[str],
) -> ModelError:
    """The error for weights that do not fit their config, with the remedy for its likely cause."""
    remedy = "Use the config.json that was saved with these weights, or save the model again."
    if misshapen:
        name, shape = next(iter(misshapen.items()))
        parameter = skeleton.state_dict(keep_vars=True)[name]
        problem = f"{name} has the shape {shape}, not {tuple(parameter.shape)}"
        tables = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
        if 0 in shape:
            remedy = "It was saved while sharded. Gather the weights, and save the model again."
        elif shape[1:] == parameter.shape[1:] and any(parameter is t.weight for t in tables):
            remedy = (
                f"If tokens were added or removed, set vocab_size to {shape[0]} in config.json."
            )
    else:
        problem = f"{missing[0]} is missing"
        if any(".lora_A." in name for name in unused):
            problem += ", and they hold LoRA weights that were never merged"
            remedy = "Save it again with PEFT's `save_pretrained`, or after `merge_and_unload`."
        elif skeleton.get_parameter(missing[0]) is skeleton.get_output_embeddings().weight:
            remedy = (
                "It was saved without a language-model head, as classifiers and embedding models "
                "are: name the causal language model that it came from. If its head is tied to "
                "its embeddings, set tie_word_embeddings to true in config.json."
            )
        elif unused:
            problem += f", and {unused[0]} is not a part of the model"
    if upgrade := upgrade_for(skeleton.config.transformers_version):
        remedy = f"{remedy}\nOr its layout is new. {upgrade}"
    return ModelError(f"{model}: the weights do not fit config.json: {problem}.", remedy)
