"""The speed benchmark for OpenNMT-py. It runs in the peers' environment, with the interface of `protocol.py`.

Settings, chosen from short runs on one thread:
- No attention and no input feeding, so that the decoder is one `nn.LSTM` call, as close to ndg_rl's as possible.
- Batches of 1,024 tokens, sorted by length, which beat 16 to 128 pairs. Large batches are slower on a CPU.
- Adam at 0.005. It converged much faster than 0.002; 0.01 was only slightly better after 100 steps.
  The learning rate is constant for half of the time, and then decays linearly to 0.
- Decoding in dynamic int8, which beat fp32 in sampling and in beam search, in batches of 512 rows, which beat 128.
  There is no bfloat16 option, and CTranslate2 converts only Transformers.
Weight averaging is enabled, as in ndg_rl. Sampling is from the whole distribution, and beams
have no length penalty.

How its model differs from ndg_rl's:
- One encoder LSTM rereads the two previous turns for each reply. There is no context LSTM.
- Encoder and decoder share embeddings, but the output layer cannot, since the two widths differ. So that
  layer has 384 inputs, where ndg_rl's has 256.
- It has four more tokens, trains in fp32, and learns no backward model and no language model.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from onmt.constants import CorpusTask
from onmt.inference_engine import InferenceEnginePY
from onmt.inputters.dynamic_iterator import build_dynamic_dataset_iter
from onmt.model_builder import build_model
from onmt.models import build_model_saver
from onmt.opts import train_opts, translate_opts
from onmt.train_single import _init_train, configure_process
from onmt.trainer import build_trainer
from onmt.utils.optimizers import Optimizer
from onmt.utils.parse import ArgumentParser
from protocol import EMBEDDING_SIZE, HIDDEN_SIZE, ScoredReplies, TimeBudget, Workspace, main

CPU_DEVICE_ID = -1
CHECKPOINT_FILE = "opennmt.pt"
TRAINING_OPTIONS = {
    "encoder_type": "rnn",
    "layers": 1,
    "word_vec_size": EMBEDDING_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "share_vocab": True,
    "share_embeddings": True,
    "vocab_size_multiple": 1,
    "global_attention": "none",
    "input_feed": 0,
    "dropout": 0.1,
    "optim": "adam",
    "learning_rate": 0.005,
    "max_grad_norm": 1,
    "normalization": "tokens",
    "average_decay": 0.002,
    "average_every": 4,
    "batch_type": "tokens",
    "batch_size": 1024,
    "valid_batch_size": 1024,
    "num_workers": 0,
    "seed": 1,
}
MAX_BUCKET_SIZE = 32768
DECODING_BATCH_SIZE = 512
SCORING_BATCH_SIZE = 128


def parse_options(add_options: Any, settings: dict[str, Any]) -> Any:
    parser = ArgumentParser()
    add_options(parser)
    return parser.parse_args(
        [f"--{key}" if value is True else f"--{key}={value}" for key, value in settings.items()]
    )


def train_model(workspace: Workspace, budget: TimeBudget) -> tuple[float, int]:
    """Run the steps of `onmt_train`, which has no time limit, with `budget` wrapping the data iterator."""
    corpora = {
        split: {
            "path_src": workspace.get_path(f"{split}.src"),
            "path_tgt": workspace.get_path(f"{split}.tgt"),
        }
        for split in ("train", "valid")
    }
    paths = {"src_vocab": workspace.get_path("vocab.txt"), "save_model": workspace.get_path("opennmt")}
    # A bucket larger than the corpus fills with duplicates, which the batcher is slow to drop.
    bucket_size = min(MAX_BUCKET_SIZE, len((workspace.directory / "train.src").read_text().splitlines()))
    options = parse_options(
        train_opts, TRAINING_OPTIONS | paths | {"data": json.dumps(corpora), "bucket_size": bucket_size}
    )
    ArgumentParser.validate_train_opts(options)
    ArgumentParser.update_model_opts(options)
    ArgumentParser.validate_model_opts(options)
    configure_process(options, CPU_DEVICE_ID)
    _, vocabs, transforms = _init_train(options)
    model = build_model(options, options, vocabs, None, CPU_DEVICE_ID)
    optimizer = Optimizer.from_opt(model, options)
    saver = build_model_saver(options, options, model, vocabs, optimizer, CPU_DEVICE_ID)
    trainer = build_trainer(options, CPU_DEVICE_ID, model, vocabs, optimizer, model_saver=saver)
    token_count = 0

    def iterate_batches(task: str) -> Iterator[Any]:
        nonlocal token_count
        for batch, bucket in build_dynamic_dataset_iter(options, transforms, vocabs, task=task):
            # After the start token, a reply of `max_tokens` tokens has no end token, as in ndg_rl.
            batch["tgt"] = batch["tgt"][:, : 1 + workspace.max_tokens]
            yield batch, bucket
            if task == CorpusTask.TRAIN:
                token_count += int(batch["tgt"][:, 1:].ne(trainer.train_loss.padding_idx).sum())

    def compute_validation_loss() -> tuple[float, int]:
        statistics = trainer.validate(iterate_batches(CorpusTask.VALID), trainer.moving_average)
        return statistics.loss, statistics.n_words

    # OpenNMT-py's schedules depend on the step, but the budget is in seconds.
    optimizer._learning_rate_decay_fn = lambda step: min(max(2 - 2 * budget.elapsed_fraction, 0), 1)
    validation_interval = 2**62
    trainer.train(
        budget.limit_batches(iterate_batches(CorpusTask.TRAIN), lambda: token_count, compute_validation_loss),
        0,
        0,
        valid_steps=validation_interval,
    )
    Path(f"{options.save_model}_step_{saver.last_saved_step}.pt").replace(workspace.get_path(CHECKPOINT_FILE))
    return compute_validation_loss()


class Decoder:
    def __init__(self, workspace: Workspace, method: str, beam_width: int, use_reranking: bool) -> None:
        settings = {
            "model": workspace.get_path(CHECKPOINT_FILE),
            "src": os.devnull,
            "output": os.devnull,
            "max_length": workspace.max_tokens,
            "max_length_ratio": 0,
            "length_penalty": "none",
            "beam_size": beam_width,
            "n_best": beam_width if use_reranking else 1,
            "random_sampling_topk": -1 if method == "sample" else 0,
            "batch_type": "sents",
            "batch_size": max(DECODING_BATCH_SIZE // beam_width, 1),
            "seed": 1,
        }
        options = parse_options(translate_opts, settings)
        ArgumentParser.validate_translate_opts(options)
        ArgumentParser._get_all_transform_translate(options)
        configure_process(options, CPU_DEVICE_ID)
        # The loader compares this option with the dtype, so the flag's own "int8" quantises nothing.
        options.precision = torch.int8
        # A checkpoint contains pickled options.
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        self._engine = InferenceEnginePY(options)
        self._scoring_options = parse_options(translate_opts, settings | {"batch_size": SCORING_BATCH_SIZE})
        ArgumentParser._get_all_transform_translate(self._scoring_options)

    def generate_replies(self, sources: list[str]) -> list[ScoredReplies]:
        scores, lines = self._engine.infer_list(sources)
        return [
            list(zip(nbest_lines, map(float, row_scores), strict=True))
            for nbest_lines, row_scores in zip(lines, scores, strict=True)
        ]

    @torch.no_grad()
    def score_pairs(self, sources: list[str], targets: list[str]) -> list[float]:
        """Return the gold scores of `targets` given `sources`, as `onmt_translate --tgt` does, but without decoding."""
        translator, scores = self._engine.translator, {}
        for batch, bucket in build_dynamic_dataset_iter(
            self._scoring_options, {}, translator.vocabs, task=CorpusTask.INFER, src=sources, tgt=targets
        ):
            source, state, encoder_output, lengths = translator._run_encoder(batch)
            translator.model.decoder.init_state(source, encoder_output, state)
            gold_scores, _ = translator._score_target(batch, encoder_output, lengths, None)
            scores.update(
                zip([(bucket, index) for index in batch["ind_in_bucket"]], gold_scores.tolist(), strict=True)
            )
        return [scores[key] for key in sorted(scores)]


if __name__ == "__main__":
    main(train_model, Decoder)
