"""The settings that a run inherits from the agent of `--init`."""

from pathlib import Path
from typing import Any

from ndg_rl import storage
from ndg_rl.agents.run import Run
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.decoding.language_agent import ChatSettings
from ndg_rl.decoding.settings import Decoding
from ndg_rl.errors import InputError
from ndg_rl.models.adapter import ADAPTER_CONFIG_FILE
from ndg_rl.models.model import BUNDLED_DIRECTORY, is_run
from ndg_rl.models.pretrained_source import PretrainedSource, resolve_location
from ndg_rl.settings import parse_settings


def read_agent_settings(init: str | None) -> dict[str, Any]:
    """Return the fields of `TrainSettings` that describe the agent `init`, or {} for a supervised model."""
    if init and init.startswith("hf:"):
        raise InputError(
            f"--init is {init}; expected a trained agent. To train this model, pass it as --policy."
        )
    directory = BUNDLED_DIRECTORY / "agent" if init == "rl" else Path(init or "")
    if not (init and is_run(directory)):
        if init and is_run(run_name := init.rpartition("@")[0] or init):
            raise InputError(
                f"--init is {init}; expected a run with no decoding method. Pass --init {run_name}."
            )
        return {}
    run = Run(directory)
    manifest, settings = run.manifest, run.settings
    inherited_fields = {
        name: getattr(settings, name) for name in ("temperature", "speaker", "partner_speaker")
    }
    if "decoding" in manifest:
        decoding_settings = parse_settings(Decoding, manifest["decoding"], directory / "run.json")
        inherited_fields["temperature"] = decoding_settings.temperature or None
    if settings.policy:
        # `load_agent` reads these two records, and a directory from `Agent.save` has no training settings.
        chat_settings = parse_settings(ChatSettings, manifest.get("chat"), directory / "run.json")
        adapter_config = storage.read_json(directory / ADAPTER_CONFIG_FILE)
        inherited_fields |= {
            "policy": f"hf:{resolve_location(str(adapter_config.get('base_model_name_or_path')), directory)}",
            "lora_rank": adapter_config.get("r"),
            "system": None if chat_settings.system == ChatSettings.system else chat_settings.system,
            "reply_tokens": chat_settings.max_tokens,
        }
    return {name: value for name, value in inherited_fields.items() if value is not None}


def require_same_adapter(settings: TrainSettings, inherited_fields: dict[str, Any]) -> None:
    """Raise `InputError` if the base model or LoRA rank in `settings` differs from `inherited_fields`."""
    if not (settings.policy and "policy" in inherited_fields):
        return
    requested_model, actual_model = (
        PretrainedSource(policy.removeprefix("hf:")).name
        for policy in (settings.policy, inherited_fields["policy"])
    )
    for flag, requested_value, actual_value in (
        ("--policy", f"hf:{requested_model}", f"hf:{actual_model}"),
        ("--lora-rank", settings.lora_rank, inherited_fields.get("lora_rank")),
    ):
        if requested_value != actual_value:
            raise InputError(
                f"{flag} is {requested_value}, but the agent of --init {settings.init} has {actual_value}. "
                f"Omit {flag}."
            )
