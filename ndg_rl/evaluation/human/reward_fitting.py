"""Fitting of a reward to preferences, by the Bradley-Terry model: P(a is chosen over b) = σ(r(a) − r(b))."""

import os
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ndg_rl import storage
from ndg_rl.corpus.splitting import normalize_texts
from ndg_rl.errors import InputError
from ndg_rl.evaluation.human.preferences import read_preferences
from ndg_rl.evaluation.metrics.intervals import compute_wilson_interval
from ndg_rl.jobs.destination import Destination, lock_output_directory
from ndg_rl.jobs.tensor_file import write_tensors
from ndg_rl.models.model import Model, ModelSource, load_model
from ndg_rl.models.pretrained_source import store_location
from ndg_rl.models.text_encoder import TextEncoder
from ndg_rl.rewards.learned import REWARD_FILES, WEIGHTS_FILE, RewardManifest, extract_features

_FOLD_COUNT, _MIN_PROMPT_COUNT = 5, 10
_L2_PENALTIES = (10.0, 1.0, 0.1, 0.01, 0.001)
_TIE_TOLERANCE = 1e-5


def fit_bradley_terry(feature_differences: Tensor, l2_penalty: float) -> Tensor:
    """Return the w that minimizes mean −log σ(w · d) + `l2_penalty` |w|² / 2.

    Each row d of the `[N, F]` `feature_differences` is the chosen reply's features minus the rejected reply's.
    """
    weight = feature_differences.new_zeros(feature_differences.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = (
            -functional.logsigmoid(feature_differences @ weight).mean()
            + l2_penalty * weight.square().sum() / 2
        )
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weight.detach()


def _normalize_prompt(history: Sequence[str]) -> bytes:
    text = unicodedata.normalize("NFKC", " ".join(history)).encode(errors="replace").decode()
    return normalize_texts(["".join(text.split())])


def _find_ties(extractor: Model | TextEncoder, replies: Sequence[str], features: Tensor) -> Tensor:
    """Return `[N]`: whether `extractor` truncates both replies of a pair to the same input.

    `replies` and `features` have N chosen rows followed by N rejected rows.
    """
    rows = torch.from_numpy(extractor.encode(replies)).double() if isinstance(extractor, Model) else features
    return torch.sub(*rows.chunk(2)).abs().amax(1) < _TIE_TOLERANCE


def fit_reward(
    pairs: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    encoder: str | None = None,
    model: ModelSource = None,
    overwrite: bool = False,
    device: str = "auto",
) -> RewardManifest:
    """Fit a reward to `pairs`, write it to the directory `out`, and return its accuracy on 20% held-out prompts.

    `reward=` accepts the directory. The features come from the LSTM `model`, or from a pretrained `encoder`. Another
    20% of the prompts select the L2 penalty. The stored weights are then fitted to all pairs. A pair whose replies
    are equal after truncation is not fitted, and counts as chance accuracy.
    """
    destination = Destination(Path(out), "reward", REWARD_FILES, overwrite=overwrite)
    destination.check_writable([pairs, model])
    if encoder is not None and model is not None:
        raise InputError("Pass --encoder or --model, not both.")
    preferences = [pair for pair in read_preferences(pairs) if pair.chosen != pair.rejected]
    # All pairs with one normalized prompt share a fold, so that no held-out prompt leaks into training.
    prompt_keys = [_normalize_prompt(pair.history) for pair in preferences]
    unique_prompt_keys = sorted({*prompt_keys}, key=lambda key: (zlib.crc32(key), key))
    if len(unique_prompt_keys) < _MIN_PROMPT_COUNT:
        raise InputError(
            f"{pairs} has pairs for {len(unique_prompt_keys)} prompts; expected at least {_MIN_PROMPT_COUNT}."
        )
    folds_by_prompt = {key: index % _FOLD_COUNT for index, key in enumerate(unique_prompt_keys)}
    histories, chosen_replies, rejected_replies = zip(*preferences, strict=True)
    extractor = (
        load_model(model, device) if encoder is None else TextEncoder(encoder.removeprefix("hf:"), device)
    )
    features = extract_features(extractor, histories * 2, chosen_replies + rejected_replies)
    is_tie = _find_ties(extractor, chosen_replies + rejected_replies, features)
    if 2 * (tie_count := int(is_tie.sum())) >= len(preferences):
        input_limit_text = (
            f"the first {extractor.config.max_tokens} tokens" if isinstance(extractor, Model) else "the part"
        )
        raise InputError(
            f"In {tie_count} of the {len(preferences)} pairs of {pairs}, chosen and rejected are equal in "
            f"{input_limit_text} that the model reads. "
            "Shorten the replies, or pass an --encoder with a longer input limit."
        )
    feature_scales = features.std(0) + 0.1 * features.std(0).mean()
    feature_differences = torch.sub(*features.chunk(2)) / feature_scales * ~is_tie[:, None]
    fold_indices = torch.tensor([folds_by_prompt[key] for key in prompt_keys])

    def compute_margins(l2_penalty: float, fold_index: int) -> Tensor:
        return feature_differences[fold_indices == fold_index] @ fit_bradley_terry(
            feature_differences[fold_indices > fold_index], l2_penalty
        )

    best_penalty = max(
        _L2_PENALTIES,
        key=lambda l2_penalty: float(functional.logsigmoid(compute_margins(l2_penalty, 1)).mean()),
    )
    test_margins = compute_margins(best_penalty, 0)
    accuracy = compute_wilson_interval(
        float(np.mean(np.sign(test_margins.numpy())) + 1) / 2, len(unique_prompt_keys[::_FOLD_COUNT])
    )
    weight = fit_bradley_terry(feature_differences, best_penalty) / feature_scales
    with lock_output_directory(destination) as directory:
        if isinstance(extractor, Model):
            extractor.save(directory / "model")
        write_tensors(directory / WEIGHTS_FILE, {"weight": weight, "bias": -(features @ weight).mean()})
        manifest = RewardManifest(None, len(preferences), len(test_margins), *accuracy)
        if isinstance(extractor, TextEncoder):
            location = store_location(extractor.source.name, directory)
            manifest = replace(manifest, encoder=location, encoder_revision=extractor.source.revision)
        storage.write_manifest(directory, "reward", asdict(manifest))
    return manifest
