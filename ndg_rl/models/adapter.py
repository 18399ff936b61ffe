"""A language model's LoRA adapter (Hu et al. 2021), and its two files in peft's format."""

import contextlib
import json
import re
import types
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ndg_rl import storage
from ndg_rl.errors import InputError, MissingPathError, import_extra
from ndg_rl.jobs.tensor_file import copy_tensors, read_tensors, write_tensors
from ndg_rl.kernels.layers import PackedLinear
from ndg_rl.models.language_model import MERGED_PRODUCTS, LanguageModel, translate_oom_error
from ndg_rl.models.pretrained import suppress_logging
from ndg_rl.models.pretrained_source import resolve_location, store_location, summarize_error
from ndg_rl.settings import parse_settings, require_range

ADAPTER_FILE, ADAPTER_CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"

_MAX_RANK = 1024
_METADATA_FIELDS = frozenset(
    {
        "task_type",
        "auto_mapping",
        "peft_version",
        "base_model_name_or_path",
        "revision",
        "inference_mode",
        "lora_dropout",
    }
)
"""Fields of peft's configuration that do not affect a loaded adapter's outputs."""


@dataclass(frozen=True)
class _LoraOptions:
    """The supported fields of peft's `LoraConfig`. Some of the others import modules or change the base weights."""

    r: int
    lora_alpha: int | float
    use_rslora: bool = False
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, int | float] = field(default_factory=dict)
    target_modules: list[str] | str | None = "all-linear"
    exclude_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    fan_in_fan_out: bool = False


def _apply_lora_layer(layer: Any, inputs: Tensor) -> Tensor:
    """Return W x + s B A x for x = `inputs`, as peft's layer does under autocast, with fewer calls."""
    base_layer, merged_products = layer.base_layer, MERGED_PRODUCTS.get()
    if layer.disable_adapters:
        return base_layer(inputs)
    if merged_products is not None and isinstance(base_layer, PackedLinear):
        if layer not in merged_products:
            merged_weight = layer.get_delta_weight("default").add_(base_layer.weight)
            merged_products[layer] = base_layer.build_product(
                merged_weight.to(base_layer.dtype), base_layer.bias
            )
        return base_layer.apply_product(merged_products[layer], inputs)
    base_outputs = base_layer(inputs)
    down_weight, up_weight = (
        matrices["default"].weight.to(base_outputs.dtype) for matrices in (layer.lora_A, layer.lora_B)
    )
    projection = functional.linear(inputs.reshape(-1, inputs.shape[-1]), down_weight)
    flat_outputs = base_outputs.reshape(len(projection), -1)
    outputs = torch.addmm(flat_outputs, projection, up_weight.T, alpha=layer.scaling["default"])
    return outputs.view(base_outputs.shape)


def _compute_probe_logits(model: LanguageModel) -> Tensor:
    with suppress_logging():
        return model.network(torch.tensor([[5, 6]], device=model.device), use_cache=False).logits


@torch.no_grad()
def _find_routers(model: LanguageModel) -> list[str]:
    """Return the names of `nn.Linear` subclasses in `model` that return a tuple, as some MoE routers do."""
    names_by_module = {
        module: name
        for name, module in model.network.named_modules()
        if isinstance(module, torch.nn.Linear) and type(module) is not torch.nn.Linear
    }
    router_names = set()

    def record_output(module: Any, _inputs: Any, output: Any) -> None:
        if not isinstance(output, Tensor):
            router_names.add(names_by_module[module])

    with contextlib.ExitStack() as exit_stack:
        for module in names_by_module:
            exit_stack.enter_context(module.register_forward_hook(record_output))
        if names_by_module:
            _compute_probe_logits(model)
    return sorted(router_names)


class Adapter:
    """Adds a zero-initialized low-rank term to the linear layers of `model`, in place.

    The output layer and routers are excluded. `options`, from a stored adapter, replace these defaults.
    """

    def __init__(
        self, model: LanguageModel, rank: int, seed: int = 0, options: _LoraOptions | None = None
    ) -> None:
        self._peft = peft = import_extra("peft", "peft")
        # The revision is read now, because a local model's files may change before `save`.
        self.model, self._revision = model, model.revision
        options = options or _LoraOptions(
            r=rank,
            lora_alpha=2 * rank,
            exclude_modules=_find_routers(model) or None,
            fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.network.modules()),
        )
        try:
            with translate_oom_error(), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                lora_config = peft.LoraConfig(task_type="CAUSAL_LM", **asdict(options))
                self.network = peft.get_peft_model(model.network, lora_config).eval()
                for layer in self.network.modules():
                    if type(layer) is peft.tuners.lora.Linear:
                        layer.forward = types.MethodType(_apply_lora_layer, layer)
                with torch.no_grad():
                    _compute_probe_logits(model)
        except InputError:
            raise
        except (TypeError, ValueError, RuntimeError, AttributeError, re.PatternError) as error:
            raise InputError(
                f"The model '{model.name}' ({model.network.config.model_type}) cannot be trained with a LoRA "
                f"adapter: {summarize_error(error).partition('. ')[0]}"
            ) from error

    def get_weights(self) -> dict[str, Tensor]:
        """Return the adapter's tensors, not copies, under their names in peft's file."""
        return dict(self._peft.get_peft_model_state_dict(self.network, save_embedding_layers=False))

    def save(self, directory: Path) -> None:
        base_location = store_location(self.model.name, directory)
        config_fields: dict[str, Any] = self.network.peft_config["default"].to_dict()
        config_fields |= {
            "base_model_name_or_path": base_location,
            "revision": self._revision,
            "inference_mode": True,
        }
        storage.write_json(
            directory / ADAPTER_CONFIG_FILE, json.loads(json.dumps(config_fields, default=sorted))
        )
        write_tensors(directory / ADAPTER_FILE, self.get_weights())


def load_adapter(run_directory: Path, device: torch.device, precision: str) -> Adapter:
    """Load the adapter in `run_directory` on the revision of the base model that it was trained on."""
    if not (run_directory / ADAPTER_FILE).is_file():
        raise MissingPathError(
            f"{run_directory} has no {ADAPTER_FILE}: the run stopped before its first validation. Resume it."
        )
    config_path = run_directory / ADAPTER_CONFIG_FILE
    config_fields = storage.read_json(config_path)
    options = _parse_options(config_fields, config_path)
    name, revision = config_fields.get("base_model_name_or_path"), config_fields.get("revision")
    if not (isinstance(name, str) and isinstance(revision, str | None)):
        raise InputError(
            f"{config_path} is corrupt: `base_model_name_or_path` and `revision` must be strings; "
            f"got {name!r:.80} and {revision!r:.80}."
        )
    model = LanguageModel(resolve_location(name, run_directory), device, precision, revision)
    adapter = Adapter(model, options.r, options=options)
    copy_tensors(
        adapter.get_weights(), read_tensors(run_directory / ADAPTER_FILE), run_directory / ADAPTER_FILE
    )
    return adapter


def _parse_options(config_fields: Mapping[str, Any], config_path: Path) -> _LoraOptions:
    """Parse the LoRA options in `config_fields`. Reject unsupported ones: ignoring them would change the outputs."""
    defaults = import_extra("peft", "peft").LoraConfig().to_dict()
    options = parse_settings(_LoraOptions, config_fields, config_path)
    for name in sorted(config_fields.keys() - asdict(options).keys() - _METADATA_FIELDS):
        if config_fields[name] and config_fields[name] != defaults.get(name):
            raise InputError(
                f"{config_path} sets `{name}` to {config_fields[name]!r:.80}, which is not supported."
            )
    for rank in (options.r, *options.rank_pattern.values()):
        require_range(f"A rank in {config_path}", rank, 1, _MAX_RANK)
    for alpha in (options.lora_alpha, *options.alpha_pattern.values()):
        require_range(f"An alpha in {config_path}", alpha, 0)
    return options
