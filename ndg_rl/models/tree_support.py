"""Probes that decide at load time whether an architecture can process a token tree."""

from typing import Any

import torch
from torch import Tensor

from ndg_rl.kernels.token_tree import TokenTree, register_tree_attention

_PROBE_TEXTS = ("I think that it is a", "I would like to go to the")


def supports_token_trees(network: Any, tokenizer: Any) -> bool:
    """Return whether the causal language model `network` computes the same logits for a tree as for its sequences."""
    register_tree_attention()
    try:
        return (
            _uses_position_ids(network)
            and _matches_sequences(network, tokenizer)
            and _isolates_branches(network)
        )
    except TypeError, ValueError, RuntimeError, IndexError, AttributeError, KeyError:
        return False  # The architecture has a custom position encoding or attention.


@torch.inference_mode()
def _uses_position_ids(network: Any) -> bool:
    tokens, *position_ids = torch.tensor([[[5, 6, 7]], [[0, 1, 2]], [[0, 3, 7]]], device=network.device)
    first_logits, second_logits = (
        network(
            tokens, attention_mask=torch.ones_like(tokens), position_ids=positions, use_cache=False
        ).logits
        for positions in position_ids
    )
    return not torch.equal(first_logits, second_logits)


@torch.inference_mode()
def _matches_sequences(network: Any, tokenizer: Any) -> bool:
    """Compare incremental decoding of two branches with a regular forward pass of `network`."""
    # The rows are natural text, because a pretrained network amplifies rounding errors on arbitrary tokens.
    rows = [tokenizer.encode(text, add_special_tokens=False) for text in _PROBE_TEXTS]
    tree = TokenTree(use_kv_cache=True)
    expected = torch.cat(
        [network(torch.tensor([row], device=network.device), use_cache=False).logits[:, -1] for row in rows]
    )
    leaves = [tree.add_path(row[:-1])[-1] for row in rows]
    tree.compute_logits(network, leaves)
    actual = tree.compute_logits(
        network, [tree.add_node(leaf, row[-1]) for leaf, row in zip(leaves, rows, strict=True)]
    )
    error = (actual.float().log_softmax(-1) - expected.float().log_softmax(-1)).abs().mean()
    return bool(tree.buffers) and bool(error < 1e-3 + 16 * torch.finfo(network.dtype).eps)


@torch.inference_mode(False)
@torch.enable_grad()
def _isolates_branches(network: Any) -> bool:
    """Return whether a leaf's logits have a gradient of exactly 0 with respect to the embeddings of another branch.

    A recurrent or convolutional layer mixes adjacent nodes, often by less than the rounding error of bf16.
    """
    tree, embeddings = TokenTree(), []

    def track_embeddings(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    other_branch, leaf = tree.add_path([5, 6, 7])[1:], tree.add_path([5, 8, 9])[-1]
    with network.get_input_embeddings().register_forward_hook(track_embeddings):
        (logits,) = tree.compute_logits(network, [leaf])
    (gradient,) = torch.autograd.grad(logits.float().logsumexp(-1), embeddings[0])
    return not gradient[0, other_branch].any()
