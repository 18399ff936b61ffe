"""Fine-tune the supervised LSTM on written dialogues, while its encoder learns a pretrained encoder's vectors.

docs/model_card.md has the commands.
"""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional

import ndg_rl
from ndg_rl.corpus import Turn, read_split
from ndg_rl.jobs.tensor_file import read_tensors, write_tensors
from ndg_rl.kernels.layers import SeededDropout, configure_layers
from ndg_rl.kernels.packing import Indices
from ndg_rl.kernels.shortlist import Shortlist
from ndg_rl.models.config import GENERIC_SPEAKER, PretrainSettings
from ndg_rl.models.model import Model
from ndg_rl.models.reward_model import ENCODER_NAME
from ndg_rl.models.text_encoder import TextEncoder
from ndg_rl.pretraining.dataset import TokenizedSplit
from ndg_rl.pretraining.likelihood import assign_roles, compute_role_losses, to_casual_text
from recipes.optimization import minimize_loss
from recipes.reward_model.data import (
    read_corpus_dialogues,
    read_records,
    read_written_dialogues,
    write_records,
)

SETTINGS = PretrainSettings(
    batch_tokens=3072, dropout=0.1, backward_share=0.15, blank_share=0.05, casual_share=0.1
)
LEARNING_RATE, VECTOR_LOSS_WEIGHT, VECTOR_BATCH_SIZE = 2.5e-3, 4.0, 320
SHORTLIST_STEP_FRACTION = 0.8


def write_sentence_vectors(data_directory: Path, work_directory: Path, /, text_count: int = 190_000) -> None:
    """Write the pretrained encoder's vectors of `text_count` short turns, the written ones first."""
    corpus = read_corpus_dialogues(data_directory)
    dialogues = read_written_dialogues(corpus) + random.Random(0).sample(corpus, len(corpus))
    turns = (turn for dialogue in dialogues for turn in dialogue[:6] if turn.count(" ") < 22)
    texts = [*dict.fromkeys(turns)][:text_count]
    write_records(work_directory / "texts.jsonl.gz", texts)
    vectors = torch.from_numpy(TextEncoder(ENCODER_NAME).embed(texts))
    write_tensors(work_directory / "vectors.safetensors", {"vectors": vectors.half()})


def read_sentence_vectors(work_directory: Path) -> tuple[list[str], Tensor]:
    """Return the texts and the `[N, D]` vectors that `write_sentence_vectors` wrote."""
    vectors = read_tensors(work_directory / "vectors.safetensors")["vectors"]
    return read_records(work_directory / "texts.jsonl.gz"), vectors.float()


def fine_tune_model(
    data_directory: Path,
    work_directory: Path,
    init: str,
    output_directory: Path,
    /,
    step_count: int = 2600,
    repeat_count: int = 4,
) -> None:
    """Fine-tune the model `init` on the corpora and `repeat_count` copies of the written dialogues."""
    torch.manual_seed(0)
    model, rng = ndg_rl.load_model(init, "cpu"), random.Random(0)
    written_dialogues = [
        [Turn(GENERIC_SPEAKER, text) for text in texts]
        for texts in read_written_dialogues(read_corpus_dialogues(data_directory))
    ]
    dialogues = itertools.chain(read_split(data_directory, "train"), written_dialogues * repeat_count)
    speaker_ids = {name: index for index, name in enumerate(model.speakers)}
    split = TokenizedSplit(dialogues, model.tokenizer, model.config, speaker_ids)
    texts, targets = read_sentence_vectors(work_directory)
    targets -= targets.mean(0)
    network = model.network
    configure_layers(network, model.precision, is_frozen=False)
    projection = nn.Linear(model.config.hidden_size, targets.shape[1])

    def compute_loss(numbered_chunks: tuple[int, Indices]) -> Tensor:
        step, chunks = numbered_chunks
        batch, roles = assign_roles(split.build_batch(chunks), SETTINGS, 0, model.tokenizer)
        shortlist = None
        if step < SHORTLIST_STEP_FRACTION * step_count:
            shortlist = Shortlist.from_frequencies(network.frequency.numpy(), SETTINGS.shortlist, step)
        losses = compute_role_losses(
            network, batch, roles, SeededDropout(SETTINGS.dropout, step, model.device), shortlist=shortlist
        )
        indices = rng.sample(range(len(texts)), VECTOR_BATCH_SIZE)
        inputs = [
            to_casual_text(texts[index]) if rng.random() < SETTINGS.casual_share else texts[index]
            for index in indices
        ]
        vectors = projection(network.encoder.encode_utterances(model.encode(inputs)).float())
        vector_loss = 1 - functional.cosine_similarity(vectors, targets[indices]).mean()
        return losses.sum() / int(split.count_target_tokens(chunks).sum()) + VECTOR_LOSS_WEIGHT * vector_loss

    plan = (
        chunks for epoch in itertools.count() for chunks in split.plan_epoch(SETTINGS.batch_tokens, epoch)
    )
    minimize_loss(
        nn.ModuleList([network, projection]), compute_loss, enumerate(plan), step_count, LEARNING_RATE
    )
    Model(network, model.tokenizer, replace(model.description, validation={})).save(output_directory)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"embed": write_sentence_vectors, "fine-tune": fine_tune_model})
