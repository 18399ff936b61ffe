"""The default partner for chit-chat."""

from ndg_rl import storage
from ndg_rl.decoding.agent import load_agent
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.models.model import BUNDLED_DIRECTORY, Model

DEFAULT_PARTNER = "default"

_RL_TEMPERATURE, _SUPERVISED_TEMPERATURE = 0.7, 0.5


def load_default_partner(model: Model) -> ReplyGenerator:
    """Return the `rl` agent if it is based on `model`, and otherwise the supervised agent. Both sample."""
    if (
        storage.read_manifest(BUNDLED_DIRECTORY / "agent", "run")["fingerprints"]["model"]
        == model.fingerprint
    ):
        return load_agent("rl", model=model, decode="sample", temperature=_RL_TEMPERATURE)
    return load_agent("supervised", model=model, temperature=_SUPERVISED_TEMPERATURE)
