"""The identity of a pretrained model: its hub name or directory, and the revision of its files."""

import functools
import os
from pathlib import Path

from ndg_rl import storage
from ndg_rl.errors import InputError, MissingPathError, import_extra

_FINGERPRINT_PREFIX = "sha256:"
_MODEL_FILE_PATTERNS = (
    "config.json",
    "generation_config.json",
    "*.safetensors",
    "pytorch_model*.bin",
    "*.index.json",
    "tokenizer*",
    "*.model",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
"""The files that determine a model's outputs. A README or a log beside them does not change the revision."""


class PretrainedSource:
    """A hub name or a local directory. If `revision` is given, no other version of the model is accepted."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        path = Path(os.path.expanduser(name))  # noqa: PTH111  Unlike pathlib, it accepts an unknown ~user.
        self.is_local = bool(name) and path.is_dir()
        self.name = str(path.resolve()) if self.is_local else name
        self._requested_revision = revision
        expects_local = revision is not None and revision.startswith(_FINGERPRINT_PREFIX)
        if expects_local and not self.is_local:
            raise MissingPathError(
                f"The pretrained model's directory {name} does not exist. Restore it, or link it to the model's "
                "new location."
            )
        if self.is_local and revision is not None and not expects_local:
            raise InputError(
                f"The directory {self.name} shadows the hub model '{name}' at revision {revision}. "
                "Rename it, or change the working directory."
            )
        if expects_local and self.revision != revision:
            raise InputError(
                f"The pretrained model in {self.name} has changed: its fingerprint is {self.revision}; "
                f"expected {revision}. Restore the original files."
            )

    @functools.cached_property
    def revision(self) -> str:
        """The hub commit, or a fingerprint of the directory's model files."""
        if self.is_local:
            directory = Path(self.name)
            paths = {path for pattern in _MODEL_FILE_PATTERNS for path in directory.glob(pattern)}
            fingerprint_inputs = (
                part for path in sorted(filter(Path.is_file, paths)) for part in (path.name, path)
            )
            return _FINGERPRINT_PREFIX + storage.compute_fingerprint(*fingerprint_inputs)
        transformers = import_extra("transformers", "transformers")
        try:
            config_path = transformers.utils.cached_file(
                self.name, "config.json", revision=self._requested_revision
            )
            # The hub's cache stores a file as snapshots/COMMIT/NAME, so this also works offline.
            return Path(config_path).parent.name
        except Exception as error:
            raise create_load_error(self.name, error) from error


def create_load_error(name: str, cause: Exception) -> InputError:
    """Wrap `cause`, which the hub, the weights file or the tokenizer of model `name` raised, in an `InputError`."""
    return InputError(f"The model '{name}' could not be downloaded or read: {summarize_error(cause)}")


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`."""
    return str(error).strip().partition("\n")[0]


def store_location(name: str, directory: Path) -> str:
    """Return the form of the model `name` to store in `directory`. It is independent of the working directory.

    The path is relative to `directory` if they are near each other, else to the home directory, else absolute.
    """
    source = PretrainedSource(name)
    if not (source.is_local or Path(name).is_absolute()):
        return name
    path, home_directory = Path(source.name), Path.home().resolve()
    if (relative_path := storage.to_portable_path(source.name, directory)) != path.name:
        return relative_path
    return (
        f"~/{path.relative_to(home_directory).as_posix()}"
        if path.is_relative_to(home_directory)
        else source.name
    )


def resolve_location(stored_location: str, directory: Path) -> str:
    """Invert `store_location`: return the model name for the `stored_location` in `directory`."""
    return storage.resolve_portable_path(os.path.expanduser(stored_location), directory)  # noqa: PTH111
