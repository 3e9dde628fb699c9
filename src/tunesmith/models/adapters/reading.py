"""Reading an adapter that PEFT, mlx-lm or tunesmith saved, and fitting it to its base model."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from tunesmith import shell
from tunesmith.errors import ModelError
from tunesmith.models import structure
from tunesmith.models.adapters import lora, targeting
from tunesmith.models.adapters.lora import CONFIG, Adapter, ExpertLora, LoraWeights, TokenRows
from tunesmith.models.sources import Repository, has_weights
from tunesmith.models.weights.files import unwrapped
from tunesmith.models.weights.stored import is_finite, not_finite
from tunesmith.vision.families import family_of

log = logging.getLogger(__name__)

_PICKLE, _MLX_WEIGHTS = "adapter_model.bin", "adapters.safetensors"
_WEIGHT_FILES = (lora.WEIGHTS, _PICKLE, _MLX_WEIGHTS)  # the first two in PEFT's order
_KEY = re.compile(
    r"base_model\.model\.(module\.)?(?P<module>.+?)(?P<inner>(\.token_adapter|\.base_layer)*)\."
    r"(?P<kind>lora_[AB]|lora_magnitude_vector|trainable_tokens_delta|weight)(\.default)?(\.weight)?"
)
_NOTE_KEYS = ("base_revision", "base_hash", "quantize", "quantize_experts")
# Options that are honoured here, or that cannot change what a finished adapter computes.
# Any other that is switched on is refused, so one that PEFT adds later is never ignored.
_UNDERSTOOD = {
    *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "ensure_weight_tying"),
    *("eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern"),
    *("layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_version"),
    *("qalora_group_size", "r", "rank_pattern", "revision", "runtime_config", "target_modules"),
    *("modules_to_save", "modules_to_tie", "target_parameters", "task_type", "use_dora"),
    *("trainable_token_indices", "use_rslora"),
}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others alter the base
}

Tensors = dict[str, Tensor]


@dataclass(frozen=True, slots=True)
class SavedAdapter:
    """An adapter's files. What their tensors mean depends on the model."""

    name: str
    config: dict[str, Any]
    notes: dict[str, Any]
    # By the module's name and whether PEFT had wrapped it twice, then by the `kind` in `_KEY`.
    modules: dict[tuple[str, bool], Tensors]

    @property
    def table_rows(self) -> int:
        """The number of rows that the embeddings must have at least."""
        ids = self.config.get("trainable_token_indices") or []
        ids = [id_ for some in ids.values() for id_ in some] if isinstance(ids, dict) else ids
        whole = [tensors["weight"] for tensors in self.modules.values() if "weight" in tensors]
        lengths = [len(table) for table in whole if table.ndim == 2]
        return max([0, *(id_ + 1 for id_ in ids), *lengths])

    def fitted(self, model: Any) -> Adapter:
        """The adapter in `model`'s names. Raises unless its tensors match its targets one for one.

        It may have been made on a multimodal model's text-only class, or the other way about.
        """
        known = dict(model.named_modules())
        inside = {*structure.decoder_of(model).modules(), model.get_output_embeddings()}
        by_bare_name = {structure.bare_name(name): name for name in known if known[name] in inside}
        vision = structure.vision_layers(model) if family_of(model.config) else {}
        vision = {name: vision[name] for name, _ in self.modules if name in vision}
        layers, stacks = structure.linear_layers(model) | vision, structure.expert_stacks(model)
        table_names = structure.table_names(model)

        branches: dict[str, lora.AdapterPart] = {}
        tables, saved_as = {}, {}
        for (saved, is_inner), tensors in self.modules.items():
            name = saved if saved in known else by_bare_name.get(structure.bare_name(saved), saved)
            if name in table_names and not any("lora" in kind for kind in tensors):
                shape = model.get_parameter(f"{name}.weight").shape
                tables[f"{name}.weight"] = self._token_rows(saved, tensors, shape)
            elif "weight" in tensors or "trainable_tokens_delta" in tensors:
                raise _unsupported(self.name, f"it replaces {name}")
            elif name in layers:
                outputs, inputs = structure.shape_of(layers[name])
                branches[f"{name}.weight"] = self._lora(saved, tensors, outputs, inputs)
                saved_as[name] = saved
            elif any(module is known.get(name) for module in stacks.values()):
                branches |= self._experts(model, name, saved, is_inner)
            elif name in known:
                raise _unsupported(self.name, f"it adapts {name}, which is not in a decoder layer")
            else:
                raise self._misfit(f"{name} is not a targeted linear layer of the decoder")

        config = self.config
        if any(name != saved for name, saved in saved_as.items()):
            names = [name for name in layers if name in saved_as]
            unset = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
            config = config | unset | {"target_modules": names}
        targeted = {name for name in layers if targeting.is_targeted(name, config)}
        if unused := saved_as.keys() - targeted:
            raise self._misfit(f"{min(unused)} is not a targeted linear layer of the decoder")
        if missing := targeted - saved_as.keys():
            raise self._misfit(f"the tensors for {min(missing)} are missing")
        if tables and structure.has_tied_head(model):
            tables = self._tied(tables, *(f"{name}.weight" for name in table_names))
        if not (branches or tables):
            raise self._misfit("it is empty")
        on_vision = frozenset(f"{name}.weight" for name in vision)
        notes = {key: self.notes[key] for key in _NOTE_KEYS if key in self.notes}
        return Adapter(self.name, config, branches | tables, on_vision, **notes)

    def _lora(
        self, name: str, tensors: Tensors, outputs: int, inputs: int, experts: int = 1
    ) -> LoraWeights:
        config, a, b = self.config, tensors.get("lora_A"), tensors.get("lora_B")
        rank = _for_layer(name, config.get("rank_pattern"), config.get("r", 8))
        alpha = _for_layer(name, config.get("alpha_pattern"), config.get("lora_alpha", 8))
        magnitude = tensors.get("lora_magnitude_vector")
        suits_config = bool(config.get("use_dora")) == (magnitude is not None)
        if a is not None and b is not None:
            suits_config &= a.shape[:-1] == b.shape[1:] == (rank * experts,)
        if a is None or b is None or not suits_config:
            raise ModelError(
                f"{self.name}: a tensor for {name} is missing, or is not of rank {rank}.",
                f"Use the {CONFIG} that was saved with these tensors. If it is that one, gather "
                "any sharded weights and save the adapter again.",
            )
        if (len(b), a.shape[1]) != (outputs, inputs):
            raise self._misfit(f"{name} has another shape in the model")
        scale = alpha / lora.scale_divisor(rank, bool(config.get("use_rslora")))
        return LoraWeights(a, b, scale, magnitude)

    def _experts(self, model: Any, name: str, saved: str, is_inner: bool) -> dict[str, ExpertLora]:
        """The part for one stack of a module of experts, by the stack's name."""
        module, targets = model.get_submodule(name), self.config.get("target_parameters") or ()
        stacks = structure.stack_names(module)
        targeted = [stack for stack in stacks if targeting.ends_with(f"{saved}.{stack}", targets)]
        wrappers = 1 + ((saved, True) in self.modules)
        if len(targeted) != wrappers or (saved, False) not in self.modules:
            raise self._misfit(f"the tensors for {saved} are not those of `target_parameters`")
        stack, tensors = targeted[0 if is_inner else -1], self.modules[saved, is_inner]
        experts, outputs, inputs = structure.stack_shape(model, f"{name}.{stack}")
        flat = self._lora(f"{saved}.{stack}", tensors, outputs, inputs, experts)
        a = flat.a.unflatten(0, (experts, -1))  # from [experts * rank, inputs]
        b = flat.b.unflatten(1, (-1, experts)).permute(2, 0, 1)  # from [outputs, rank * experts]
        return {f"{name}.{stack}": ExpertLora(a, b, flat.scale, module.is_transposed, is_inner)}

    def _token_rows(self, name: str, tensors: Tensors, shape: torch.Size) -> TokenRows:
        ids = self.config.get("trainable_token_indices") or ()
        if isinstance(ids, dict):
            ids = next((some for key, some in ids.items() if name.endswith(key)), ())
        expected = {"weight": shape, "trainable_tokens_delta": (len(ids), shape[1])}
        if any(tensor.shape != expected[kind] for kind, tensor in tensors.items()):
            raise self._misfit(f"{name} has another shape in the model")
        whole, rows = tensors.get("weight"), tensors.get("trainable_tokens_delta")
        if whole is None:
            return TokenRows(tensors["trainable_tokens_delta"], tuple(ids))
        if rows is not None:  # PEFT also saves a table whole if it was resized
            whole = whole.index_copy(0, torch.tensor(ids), rows.to(whole))
        return TokenRows(whole, None)

    def _tied(self, tables: dict[str, TokenRows], inputs: str, head: str) -> dict[str, TokenRows]:
        """The one part for tied embeddings and head. Raises if PEFT trained them apart."""
        first, second = tables.get(inputs), tables.get(head)
        is_tied = self.config.get("ensure_weight_tying") or not self.config.get("modules_to_save")
        if first is None or not (is_tied or (second and first.rows.equal(second.rows))):
            raise _unsupported(self.name, "it unties the head from the embeddings")
        return {inputs: replace(first, tied_to=head)}

    def _misfit(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.name} does not fit its base model: {problem}.",
            f"Check `base_model_name_or_path` and `target_modules` in its {CONFIG}.",
        )


def is_adapter(repository: Repository) -> bool:
    """Whether a repository holds an adapter, and not just a stray config beside a whole model."""
    if not (repository.folder / CONFIG).exists():
        return False
    if repository.names().isdisjoint(_WEIGHT_FILES) and _holds_a_model(repository):
        log.warning(f"{repository.name}: {CONFIG} is ignored, since its weights are missing.")
        return False
    return True


def read_adapter(repository: Repository) -> SavedAdapter:
    """The adapter that PEFT, mlx-lm or tunesmith saved in a repository."""
    name, config, names = repository.name, repository.read_json(CONFIG), repository.names()
    expected = _MLX_WEIGHTS if "lora_parameters" in config else lora.WEIGHTS
    weights, *ignored = [file for file in _WEIGHT_FILES if file in names] or [expected]
    if ignored and not repository.commit:
        log.warning(f"{name}: as in PEFT, the adapter is {weights}, and not {ignored[0]}.")
    if weights != _MLX_WEIGHTS:
        _require_known_options(name, config)
    if weights == _PICKLE:
        raise _pickled(repository)
    tensors = load_file(repository.fetch_tensors(weights)[0], backend="pread")
    if weights == _MLX_WEIGHTS:
        config, tensors = _from_mlx(name, config, tensors)

    modules: dict[tuple[str, bool], Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(unwrapped(key))):
            raise _unsupported(name, f"the tensor {key} would go unused")
        if not is_finite(tensor):
            raise not_finite(name, key.removeprefix("base_model.model."))
        is_inner = bool(match["inner"]) and match["kind"].startswith("lora")
        modules[match["module"], is_inner][match["kind"]] = tensor
    notes = repository.read_json(lora.NOTES)
    if notes.get("format", 1) != 1:
        raise ModelError(f"{name}: a newer tunesmith wrote this.", "Upgrade tunesmith.")
    if _holds_a_model(repository):  # which may have the adapter merged in already
        log.info(
            f"{name} holds both a model and an adapter. The adapter is applied to the base that "
            f"it names, {config.get('base_model_name_or_path')}."
        )
    return SavedAdapter(name, config, notes, dict(modules))


def _holds_a_model(repository: Repository) -> bool:
    names = repository.names()
    return "config.json" in names and has_weights(names)


def _from_mlx(name: str, config: Any, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """mlx-lm's adapter in PEFT's terms. mlx-lm adds `scale * x @ lora_a @ lora_b` to a layer."""
    layers, renamed = set(), {}
    for key, tensor in tensors.items():
        layer, _, half = key.rpartition(".lora_")
        if half not in ("a", "b") or tensor.ndim != 2:  # DoRA, full tuning or experts
            raise ModelError(
                f"{name}: tunesmith reads mlx-lm's plain LoRA on linear layers, but not {key}.",
                "Merge it with `mlx_lm.fuse --dequantize`, and use the merged model.",
            )
        layers.add(layer)
        renamed[f"base_model.model.{layer}.lora_{half.upper()}.weight"] = tensor.T.contiguous()
    given = config.get("lora_parameters") or {}
    if not {"rank", "scale"} <= given.keys():
        raise ModelError(
            f"{name}: adapter_config.json does not give this mlx-lm adapter's rank and scale.",
            'Add those that it was trained with, as "lora_parameters": {"rank": 8, "scale": 20}.',
        )
    translated = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.get("base_model_name_or_path") or config.get("model"),
        "r": given["rank"],
        "lora_alpha": given["scale"] * given["rank"],
        "target_modules": sorted(layers),
    }
    return translated, renamed


def _pickled(repository: Repository) -> ModelError:
    """The error for an adapter in PEFT's older format, with the command that converts it."""
    script = (
        "import torch; from safetensors.torch import save_file; "
        f"w = torch.load('{_PICKLE}', 'cpu', weights_only=True); "
        f"save_file({{k: w[k].contiguous().clone() for k in w}}, '{lora.WEIGHTS}')"
    )
    first, go = "Convert it", f"cd {shell.quote(str(repository.folder))}"
    if repository.commit:
        first = "Convert a copy, and name its folder"
        go = f"hf download {shell.quote(repository.name)} --local-dir adapter && cd adapter"
    return ModelError(
        f"{repository.name}: its weights are a pickle ({_PICKLE}), and adapters are read only "
        "from safetensors.",
        f'{first}: {go} && python -c "{script}"',
    )


def _require_known_options(name: str, config: dict[str, Any]) -> None:
    remedy = "Run it with PEFT, or train a LoRA adapter on its base model."  # merging cannot help
    if "num_virtual_tokens" in config or "adapter_len" in config:
        kind = config.get("peft_type")
        raise ModelError(f"{name} is a learned prompt ({kind}), not LoRA.", remedy)
    if (task := config.get("task_type")) in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise ModelError(f"{name} is an adapter for {task}, not for generating text.", remedy)
    for option, value in config.items():
        if value and option not in _UNDERSTOOD and value not in _ALLOWED.get(option, ()):
            raise _unsupported(name, f"it sets {option} to {value!r}")


def _unsupported(name: str, reason: str) -> ModelError:
    return ModelError(
        f"{name}: tunesmith reads LoRA, DoRA and trained embeddings, but {reason}.",
        "Merge it with PEFT's `merge_and_unload`, and use the merged model.",
    )


def _for_layer(name: str, patterns: dict[str, float] | None, default: float) -> float:
    """A layer's value in PEFT's `rank_pattern` or `alpha_pattern`."""
    matching = (v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(matching, default)
