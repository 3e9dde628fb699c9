"""Reading an adapter that PEFT, mlx-lm or tunesmith saved, and fitting it to its base model."""

import logging
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tunesmith import shell
from tunesmith.errors import ModelError
from tunesmith.models import structure
from tunesmith.models.adapters import mlx, targeting
from tunesmith.models.adapters.lora import CONFIG, NOTES, WEIGHTS, Adapter
from tunesmith.models.adapters.parts import ExpertLora, LoraWeights, Part, TokenRows
from tunesmith.models.sources import Repository, open_tensors
from tunesmith.models.weights import finite, keys, selection
from tunesmith.vision.families import family_of

log = logging.getLogger(__name__)

_PICKLE = "adapter_model.bin"
_WEIGHT_FILES = (WEIGHTS, _PICKLE, mlx.WEIGHTS)  # the first two in PEFT's order
_KEY = re.compile(
    r"base_model\.model\.(module\.)?(?P<module>.+?)(?P<inner>(\.token_adapter|\.base_layer)*)\."
    r"(?P<kind>lora_[AB]|lora_magnitude_vector|trainable_tokens_delta|weight)(\.default)?(\.weight)?"
)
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


Tensors = dict[str, Tensor]  # one module's, by the `kind` in their keys


@dataclass(frozen=True, slots=True)
class SavedAdapter:
    """An adapter's files. What their tensors mean depends on the model."""

    name: str
    config: dict[str, Any]
    notes: dict[str, Any]
    modules: dict[tuple[str, bool], Tensors]  # by name, and whether PEFT had wrapped it twice

    @property
    def table_rows(self) -> int:
        """The number of rows that the embeddings must have at least."""
        ids = self.config.get("trainable_token_indices") or []
        ids = [id_ for some in ids.values() for id_ in some] if isinstance(ids, dict) else ids
        tables = (
            len(found["weight"])
            for found in self.modules.values()
            if "weight" in found and found["weight"].ndim == 2
        )
        return max([0, *(id_ + 1 for id_ in ids), *tables])

    def fitted(self, model: Any) -> Adapter:
        """The adapter in `model`'s names. Raises unless its tensors match its targets one for one.

        It may have been made on a multimodal model's text-only class, or the other way about.
        """
        known = dict(model.named_modules())
        inside = {*structure.decoder_of(model).modules(), model.get_output_embeddings()}
        by_bare_name = {structure.bare_name(name): name for name in known if known[name] in inside}
        layers, stacks = structure.linear_layers(model), structure.expert_stacks(model)
        vision = structure.vision_layers(model) if family_of(model.config) else {}
        layers |= {name: vision[name] for name, _ in self.modules if name in vision}
        table_names = structure.table_names(model)
        branches: dict[str, Part] = {}
        tables, adapted = {}, {}
        for (theirs, is_inner), tensors in self.modules.items():
            name = (
                theirs if theirs in known else by_bare_name.get(structure.bare_name(theirs), theirs)
            )
            if name in table_names and not any("lora" in kind for kind in tensors):
                tables[name] = theirs, tensors
            elif "weight" in tensors or "trainable_tokens_delta" in tensors:
                raise _unsupported(self.name, f"it replaces {name}")
            elif name in layers:
                branches[f"{name}.weight"] = self._lora(
                    theirs, tensors, structure.shape_of(layers[name])
                )
                adapted[name] = theirs
            elif own := [stack for stack, module in stacks.items() if module is known.get(name)]:
                branches |= self._experts(model, own, theirs, is_inner, tensors)
            elif name in known:
                raise _unsupported(self.name, f"it adapts {name}, which is not in a decoder layer")
            else:
                raise self._misfit(f"{name} is not a targeted linear layer of the decoder")
        config = self.config
        if any(name != theirs for name, theirs in adapted.items()):
            names = [name for name in layers if name in adapted]
            unset = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
            config = config | unset | {"target_modules": names}
        self._check_targets(config, set(adapted), layers)
        if not (branches := branches | self._rows(model, tables)):
            raise self._misfit("it is empty")
        notes = (self.notes.get(key) for key in ("base_revision", "quantize", "quantize_experts"))
        revision, quantize, quantize_experts = notes
        adapter = Adapter(self.name, config, branches, revision, quantize, bool(quantize_experts))
        in_tower = frozenset(f"{name}.weight" for name in vision if name in adapted)
        return replace(adapter, on_vision=in_tower, base_hash=self.notes.get("base_hash"))

    def _check_targets(
        self, config: dict[str, Any], adapted: set[str], layers: dict[str, Any]
    ) -> None:
        expected = {name for name in layers if targeting.is_targeted(name, config)}
        problems = [f"the tensors for {name} are missing" for name in expected - adapted]
        problems += [
            f"{name} is not a targeted linear layer of the decoder" for name in adapted - expected
        ]
        if problems:
            raise self._misfit(min(problems))

    def _lora(
        self, name: str, tensors: Tensors, shape: tuple[int, int], experts: int = 1
    ) -> LoraWeights:
        config, a, b = self.config, tensors.get("lora_A"), tensors.get("lora_B")
        rank = _for_layer(name, config.get("rank_pattern"), config.get("r", 8))
        alpha = _for_layer(name, config.get("alpha_pattern"), config.get("lora_alpha", 8))
        magnitude = tensors.get("lora_magnitude_vector")
        is_whole = bool(config.get("use_dora")) == (magnitude is not None)
        if (
            a is None
            or b is None
            or not is_whole
            or not a.shape[:-1] == b.shape[1:] == (rank * experts,)
        ):
            raise ModelError(
                f"{self.name}: a tensor for {name} is missing, or is not of rank {rank}.",
                f"Use the {CONFIG} that was saved with these tensors. If it is that one, gather "
                "any sharded weights and save the adapter again.",
            )
        if (len(b), a.shape[1]) != shape:
            raise self._misfit(f"{name} has another shape in the model")
        return LoraWeights(
            a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), magnitude
        )

    def _experts(
        self, model: Any, stacks: list[str], theirs: str, is_inner: bool, tensors: Tensors
    ) -> dict[str, Part]:
        targets = self.config.get("target_parameters") or ()
        names = {f"{theirs}.{stack.rpartition('.')[2]}": stack for stack in stacks}
        targeted = [name for name in names if targeting.ends_with(name, targets)]
        if (
            len(targeted) != 1 + ((theirs, True) in self.modules)
            or (theirs, False) not in self.modules
        ):
            raise self._misfit(f"the tensors for {theirs} are not those of `target_parameters`")
        name = targeted[0 if is_inner else -1]
        experts, outputs, inputs = structure.stack_shape(model, names[name])
        flat = self._lora(name, tensors, (outputs, inputs), experts)
        is_transposed = structure.expert_stacks(model)[names[name]].is_transposed
        return {
            names[name]: ExpertLora.from_peft(
                flat.a, flat.b, experts, flat.scale, is_transposed, is_inner
            )
        }

    def _rows(self, model: Any, tables: dict[str, tuple[str, Tensors]]) -> dict[str, Part]:
        found = {}
        for name, (theirs, tensors) in tables.items():
            ids = self.config.get("trainable_token_indices")
            if isinstance(ids, dict):
                ids = next((some for key, some in ids.items() if theirs.endswith(key)), None)
            whole, rows = tensors.get("weight"), tensors.get("trainable_tokens_delta")
            shape = model.get_parameter(f"{name}.weight").shape
            if (whole is not None and whole.shape != shape) or (
                rows is not None and rows.shape != (len(ids or ()), shape[1])
            ):
                raise self._misfit(f"{name} has another shape in the model")
            if whole is None:
                found[name] = TokenRows(tensors["trainable_tokens_delta"], tuple(ids or ()))
            else:  # PEFT saves a table whole if it was resized
                whole = (
                    whole
                    if rows is None
                    else whole.index_copy(0, torch.tensor(ids), rows.to(whole))
                )
                found[name] = TokenRows(whole, None)
        inputs, head = structure.table_names(model)
        if found and structure.has_tied_head(model):
            first, second = found.get(inputs), found.get(head)
            is_tied = self.config.get("ensure_weight_tying") or not self.config.get(
                "modules_to_save"
            )
            if first is None or not (is_tied or (second and first.rows.equal(second.rows))):
                raise _unsupported(self.name, "it unties the head from the embeddings")
            found = {inputs: replace(first, tied_to=f"{head}.weight")}
        return {f"{name}.weight": rows for name, rows in found.items()}

    def _misfit(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.name} does not fit its base model: {problem}.",
            f"Check `base_model_name_or_path` and `target_modules` in its {CONFIG}.",
        )


def is_adapter(repository: Repository) -> bool:
    """Whether it holds an adapter, and not just an adapter's config left beside a whole model."""
    if not (repository.folder / CONFIG).exists():
        return False
    if repository.names().isdisjoint(_WEIGHT_FILES) and _holds_a_model(repository):
        log.warning(
            f"{repository.name}: {CONFIG} is ignored, since no adapter's weights are there."
        )
        return False
    return True


def read_adapter(repository: Repository) -> SavedAdapter:
    """The adapter that PEFT, mlx-lm or tunesmith saved there."""
    name, (config, tensors) = repository.name, _read_files(repository)
    modules: dict[tuple[str, bool], Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(keys.unwrapped(key))):
            raise _unsupported(name, f"the tensor {key} would go unused")
        if not finite.is_finite(tensor):
            raise finite.refusal(name, key.removeprefix("base_model.model."))
        is_inner = bool(match["inner"]) and match["kind"].startswith("lora")
        modules[match["module"], is_inner][match["kind"]] = tensor
    notes = repository.read_json(NOTES)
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
    return "config.json" in names and selection.has_weights(names)


def _read_files(repository: Repository) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """An adapter's config and tensors, in PEFT's terms."""
    name, config, names = repository.name, repository.read_json(CONFIG), repository.names()
    expected = mlx.WEIGHTS if "lora_parameters" in config else WEIGHTS
    weights, *ignored = [file for file in _WEIGHT_FILES if file in names] or [expected]
    if ignored and not repository.commit:
        log.warning(f"{name}: as in PEFT, the adapter is {weights}, and not {ignored[0]}.")
    if weights != mlx.WEIGHTS:
        _require_known_options(name, config)
    if weights == _PICKLE:
        raise _pickled(repository)
    with open_tensors(repository.fetch_tensors(weights)[0]) as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    return mlx.as_peft(name, config, tensors) if weights == mlx.WEIGHTS else (config, tensors)


def _pickled(repository: Repository) -> ModelError:
    """The error for an adapter in PEFT's older format, with the command that converts it."""
    script = (
        "import torch; from safetensors.torch import save_file; "
        f"w = torch.load('{_PICKLE}', 'cpu', weights_only=True); "
        f"save_file({{k: w[k].contiguous().clone() for k in w}}, '{WEIGHTS}')"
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
    # Merging helps neither of the first two: one has nothing to merge, and one no head for text.
    if "num_virtual_tokens" in config or "adapter_len" in config:
        raise ModelError(
            f"{name} is a learned prompt ({config.get('peft_type')}), not LoRA.",
            "Run it with PEFT, or train a LoRA adapter on its base model.",
        )
    if config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise ModelError(
            f"{name} is an adapter for {config['task_type']}, not for generating text.",
            "Run it with PEFT, or train a LoRA adapter on its base model.",
        )
    for option, value in config.items():
        if value and option not in _UNDERSTOOD and value not in _ALLOWED.get(option, ()):
            raise _unsupported(name, f"it sets {option} to {value!r}")


def _unsupported(name: str, reason: str) -> ModelError:
    return ModelError(
        f"{name}: tunesmith reads LoRA, DoRA and trained embeddings, but {reason}.",
        "Merge it with PEFT's `merge_and_unload`, and use the merged model.",
    )


def _for_layer(name: str, patterns: dict[str, float] | None, default: float) -> float:
    matching = (v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(matching, default)
