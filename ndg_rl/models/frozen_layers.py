"""The lower layers of a transformer while RL trains only the layers above them.

Their output depends on no trained weight. Sampling therefore stores it in its token tree, and the passes of the KL
reference and of the loss start from there.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ndg_rl.kernels.token_tree import TokenTree, cache_rows, pad_nodes

_BUFFER_NAME = "frozen layers"


class FrozenLayers:
    """The first `len(lower_layers)` decoder layers of a network, which precede `first_trained_layer`."""

    def __init__(self, lower_layers: list[nn.Module], first_trained_layer: nn.Module) -> None:
        self.lower_layers, self.first_trained_layer = lower_layers, first_trained_layer

    def _map_output(self, function: Callable[[Tensor], Tensor]) -> contextlib.AbstractContextManager[Any]:
        return self.first_trained_layer.register_forward_pre_hook(
            lambda _, inputs: (function(inputs[0]), *inputs[1:])
        )

    def record_output(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which a token tree with a KV cache also caches the output of these layers."""

        def record(hidden_states: Tensor) -> Tensor:
            cache_rows(_BUFFER_NAME, hidden_states[0])
            return hidden_states

        return self._map_output(record)

    @contextlib.contextmanager
    def reuse_output(self, tree: TokenTree, sampled_tree: TokenTree) -> Iterator[None]:
        """Skip these layers in a pass over `tree` if `sampled_tree` has their output. Either way, stop the gradient."""
        with contextlib.ExitStack() as exit_stack:
            if nodes := sampled_tree.find_cached_nodes(tree):
                output = sampled_tree.buffers[_BUFFER_NAME][pad_nodes(np.array(nodes))][None]
                for layer in self.lower_layers:
                    vars(layer)["forward"] = lambda *_, **__: output
                    exit_stack.callback(vars(layer).pop, "forward")
            exit_stack.enter_context(self._map_output(Tensor.detach))
            yield


@torch.no_grad()
def find_frozen_layers(network: Any, trained_layer_count: int) -> FrozenLayers | None:
    """Return the layers of `network` below the top `trained_layer_count`, which must support token trees.

    Return None if there are none, or if the upper layers read more than their output, such as their keys and values.
    """
    layer_count = getattr(network.config.get_text_config(), "num_hidden_layers", 0)
    layer_lists = (module for module in network.modules() if isinstance(module, nn.ModuleList))
    layers = next(([*layer_list] for layer_list in layer_lists if len(layer_list) == layer_count), [])
    if len(layers) <= trained_layer_count:
        return None
    frozen_layers = FrozenLayers(layers[:-trained_layer_count], layers[-trained_layer_count])
    sampled_tree, tree = TokenTree(use_kv_cache=True), TokenTree()
    sampled_tree.add_path([5, 6, 7])
    nodes = tree.add_path([5, 6, 7])
    try:
        with frozen_layers.record_output():
            expected = sampled_tree.compute_logits(network, nodes)
        with frozen_layers.reuse_output(tree, sampled_tree):
            actual = tree.compute_logits(network, nodes)
    except TypeError, ValueError, RuntimeError, IndexError, AttributeError, KeyError:
        return None
    tolerance = 1e-4 + 4 * torch.finfo(network.dtype).eps * float(expected.abs().max())
    return frozen_layers if torch.allclose(actual, expected, rtol=0, atol=tolerance) else None
