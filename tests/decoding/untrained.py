"""Randomly initialized models of every architecture in `KINDS`."""

from dataclasses import replace

from ndg_rl.models.model import Model, build_network
from tests.models.test_oracle import KINDS

__all__ = ["KINDS", "build_untrained_model"]


def build_untrained_model(template_model, architecture):
    """Return a model of architecture `architecture`, with the sizes, tokenizer and speakers of `template_model`."""
    description = replace(
        template_model.description, config=replace(template_model.config, **KINDS[architecture])
    )
    network = build_network(description, seed=0)
    network.decoder.gain.data *= 0.5
    network.decoder.head.bias.data[0] = 4
    return Model(network, template_model.tokenizer, description, "fp32")
