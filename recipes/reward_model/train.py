"""Train the reward model in two stages. README.md in this directory has the commands."""

import itertools
import random
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import tyro
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

import ndg_rl
from ndg_rl.jobs.tensor_file import read_tensors, write_tensors
from ndg_rl.kernels.layers import Dense, Dropout, SeededDropout, configure_layers, skip_dropout
from ndg_rl.kernels.precision import resolve_precision
from ndg_rl.models.reward_model import RewardModel, select_turns
from ndg_rl.models.reward_network import REFERENCE_HISTORY_COUNT, WIDTH, RatingHead
from recipes.optimization import minimize_loss
from recipes.reward_model.batches import (
    SOURCE_BLOCK_COUNTS,
    Batch,
    Sources,
    corrupt_reply,
    sample_batch,
    sample_examples,
)
from recipes.reward_model.data import (
    Example,
    LabelledItem,
    iterate_examples,
    read_corpus_dialogues,
    read_labelled_items,
    read_records,
    read_written_dialogues,
    write_records,
)
from recipes.sentence_vectors import read_sentence_vectors

GENERIC_REPLIES = Path(__file__).with_name("generic_replies.txt")
MALFORMED_FILE = "malformed.jsonl.gz"
LORA_RANK = 48
DRIFT_WEIGHT, CONTRASTIVE_WEIGHT = 0.3, 0.15
TOPIC_COUNT = 40
MIN_SAMPLE_WORDS = 4

EncodeFunction = Callable[[Sequence[str]], Tensor]


def sample_gibberish(messages: Sequence[str], count: int, rng: random.Random) -> list[Example]:
    """Return `count` replies of random tokens, after histories in which one or both turns are random tokens too.

    Without these, the head takes the similarity of two such texts for relevance.
    """
    model = ndg_rl.load_model()
    texts = [
        model.tokenizer.decode(rng.choices(range(2, model.config.vocab_size), k=rng.randint(3, 31)))
        for _ in range(count)
    ]
    return [
        (
            rng.sample([rng.choice(texts), rng.choice(rng.choice([texts, messages]))], 2)[rng.randrange(2) :],
            text,
        )
        for text in texts
    ]


def write_malformed(data_directory: Path, work_directory: Path, /, message_count: int = 20_000) -> None:
    """Write two negatives for each message: its real reply corrupted, and a sample of the LSTM at temperature 1.

    The file also has `sample_gibberish`.
    """
    rng, corpus = random.Random(0), read_corpus_dialogues(data_directory)
    examples = [
        example
        for dialogues in (corpus, read_written_dialogues(corpus))
        for example in rng.sample([*iterate_examples(dialogues)], message_count // 2)
    ]
    samples = ndg_rl.load_agent("supervised").reply([history for history, _ in examples])
    negatives = [
        (history, text)
        for (history, reply), sample in zip(examples, samples, strict=True)
        for text in (corrupt_reply(reply, rng.choice(examples)[1], rng), sample)
        if text != reply and len(text.split()) >= MIN_SAMPLE_WORDS
    ]
    gibberish = sample_gibberish([reply for _, reply in examples], message_count // 4, rng)
    write_records(work_directory / MALFORMED_FILE, negatives + gibberish)


def is_held_out(item: LabelledItem) -> bool:
    """Return whether `item` is among the 3% of labelled histories that measure the fit."""
    return zlib.crc32(item.history[-1].encode()) % 100 < 3


def read_sources(data_directory: Path, work_directory: Path) -> tuple[Sources, list[LabelledItem]]:
    """Return the training data, with one group for each source of real examples, and the held-out items."""
    corpus = read_corpus_dialogues(data_directory)
    items = [*itertools.chain(*read_labelled_items(corpus).values())]
    sources = Sources(
        {
            "corpus": [[*iterate_examples(corpus)]],
            "written": [[*iterate_examples(read_written_dialogues(corpus))]],
        },
        [*itertools.filterfalse(is_held_out, items)],
        read_records(work_directory / MALFORMED_FILE),
        GENERIC_REPLIES.read_text(encoding="utf-8").splitlines(),
    )
    return sources, [*filter(is_held_out, items)]


def compute_rating_loss(
    head: RatingHead, batch: Batch, vectors: Tensor, dropout: Dropout = skip_dropout
) -> Tensor:
    """Return the weighted cross-entropy of the known targets, plus a symmetric InfoNCE loss on the real rows.

    `vectors` are the encoder's outputs for `batch.text_indices`.
    """
    rows, targets = torch.tensor(batch.rows), torch.tensor(batch.targets, dtype=torch.float32)
    histories, history_indices = rows[:, :-1].unique(dim=0, return_inverse=True)
    replies, reply_indices = rows[:, -1].unique(return_inverse=True)
    history_codes = head.encode_histories(vectors[histories], dropout).index_select(0, history_indices)
    reply_codes = head.encode_replies(vectors[replies], dropout).index_select(0, reply_indices)
    logits = head.classify_pairs(history_codes, reply_codes)
    weights = ~targets.isnan() * torch.tensor(batch.weights)[:, None]
    loss = functional.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), weights, reduction="sum")
    match_scores = (
        history_codes[batch.real_row_indices, :WIDTH] @ reply_codes[batch.real_row_indices, :WIDTH].T
    )
    contrastive_loss = -sum(match_scores.log_softmax(axis).diag().mean() for axis in (0, 1))
    return loss / weights.sum() + CONTRASTIVE_WEIGHT * contrastive_loss


class LowRankUpdate(nn.Module):
    """A parametrization that adds `up @ down` to a weight."""

    def __init__(self, output_size: int, input_size: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.zeros(output_size, LORA_RANK))
        self.down = nn.Parameter(torch.randn(LORA_RANK, input_size) * input_size**-0.5)

    def forward(self, weight: Tensor) -> Tensor:
        return torch.addmm(weight, self.up, self.down)


def train_encoder(
    data_directory: Path,
    work_directory: Path,
    output_path: Path,
    /,
    step_count: int = 4000,
    learning_rate: float = 8e-4,
) -> None:
    """Train a LoRA update of the encoder under a temporary head, on small batches, and write the update."""
    torch.manual_seed(0)
    model, rng = RewardModel(), random.Random(0)
    configure_layers(model, resolve_precision("auto", model.device), is_frozen=False)
    model.encoder.requires_grad_(False).token_projection.requires_grad_()
    for layer in [module for module in model.encoder.layers.modules() if isinstance(module, Dense)]:
        parametrize.register_parametrization(layer, "weight", LowRankUpdate(*layer.weight.shape))
    sources, _ = read_sources(data_directory, work_directory)
    anchor_texts, anchor_vectors = read_sentence_vectors(work_directory)
    anchor_indices = {text: index for index, text in enumerate(anchor_texts)}

    def compute_loss(_: int) -> Tensor:
        batch = sample_batch(sources, 4, rng)
        with parametrize.cached():
            vectors = model.encode_turns([*batch.text_indices])
        # The sentence vectors stay near the pretrained ones, which cover far more topics than the labels.
        indices = torch.tensor([anchor_indices.get(text, -1) for text in batch.text_indices])
        cosines = (vectors[indices >= 0, :WIDTH] * anchor_vectors[indices[indices >= 0]]).sum(1)
        return compute_rating_loss(model.head, batch, vectors) + DRIFT_WEIGHT * (1 - cosines.mean())

    minimize_loss(model, compute_loss, range(step_count), step_count, learning_rate)
    weights = {
        name.replace("parametrizations.weight.0", "weight"): parameter.detach().half()
        for name, parameter in model.encoder.named_parameters("encoder")
        if parameter.requires_grad
    }
    write_tensors(output_path, weights)


def cache_vectors(model: RewardModel, vectors: dict[str, Tensor]) -> EncodeFunction:
    """Return `model.encode_turns`, which encodes only the texts that `vectors` lacks, and adds them to it."""

    @torch.no_grad()
    def encode_turns(texts: Sequence[str]) -> Tensor:
        if new_texts := [*dict.fromkeys(text for text in texts if text not in vectors)]:
            vectors.update(zip(new_texts, model.encode_turns(new_texts).half(), strict=True))
        return torch.stack([vectors[text] for text in texts]).float()

    return encode_turns


def encode_histories(examples: Iterable[Example], encode_turns: EncodeFunction) -> Tensor:
    """Return the `[B, 2, 2D]` turn vectors of the histories of `examples`."""
    texts = [text for example in examples for text in select_turns(*example)[:-1]]
    return encode_turns(texts).unflatten(0, (-1, 2))


def group_by_topic(examples: Sequence[Example], encode_turns: EncodeFunction) -> list[list[Example]]:
    """Return the clusters of spherical k-means on the sentence vectors of the last turns of the histories."""
    vectors = encode_turns([history[-1] for history, _ in examples])[:, :WIDTH]
    centroids = vectors[torch.randperm(len(vectors))[:TOPIC_COUNT]]
    for _ in range(6):
        cluster_indices = (vectors @ centroids.T).argmax(1)
        centroids = functional.normalize(torch.zeros_like(centroids).index_add_(0, cluster_indices, vectors))
    groups = defaultdict(list)
    for index, example in zip(cluster_indices.tolist(), examples, strict=True):
        groups[index].append(example)
    return [*groups.values()]


def fit_head(
    head: RatingHead, sources: Sources, encode_turns: EncodeFunction, step_count: int, learning_rate: float
) -> None:
    """Train `head` on large batches, and set its reference histories. `sources` receives the topic groups."""
    rng, dropout = random.Random(0), SeededDropout(0.15, 0, torch.device("cpu"))
    reference_examples = []
    for name, (examples,) in sources.groups.items():
        count = round(REFERENCE_HISTORY_COUNT * SOURCE_BLOCK_COUNTS[name] / sum(SOURCE_BLOCK_COUNTS.values()))
        reference_examples += sample_examples(examples, count, rng)
        # Half of the blocks then have one topic, so that a negative is not recognizable by its topic alone.
        sources.groups[name] = [examples, *group_by_topic(examples, encode_turns)]

    def compute_loss(_: int) -> Tensor:
        batch = sample_batch(sources, 32, rng)
        return compute_rating_loss(head, batch, encode_turns([*batch.text_indices]), dropout)

    configure_layers(head, resolve_precision("auto", torch.device("cpu")), is_frozen=False)
    minimize_loss(head, compute_loss, range(step_count), step_count, learning_rate, weight_decay=0.1)
    with torch.no_grad():
        codes = head.encode_histories(encode_histories(reference_examples, encode_turns))
        head.reference_embeddings.copy_(codes[:, :WIDTH])


def report_fit(model: RewardModel, items: Sequence[LabelledItem]) -> None:
    examples = [
        (item.history, *pair) for item in items for pair in zip(item.replies, item.labels, strict=True)
    ]
    histories, replies, labels = zip(*examples, strict=True)
    sensible, specific, _ = model.rate_replies(histories, replies)
    accuracy = np.mean((sensible > 0.5) == (np.array(labels) > 0))
    correlation = spearmanr(sensible * (1 + specific), labels).statistic
    print(f"{len(labels):,} held-out labels, accuracy {accuracy:.3f}, Spearman {correlation:.3f}")


def train_head(
    data_directory: Path,
    work_directory: Path,
    encoder_path: Path,
    output_path: Path,
    /,
    step_count: int = 4000,
    learning_rate: float = 2e-3,
) -> None:
    """Train a new head on the frozen encoder of `encoder_path`, write both, and print the fit on held-out labels."""
    torch.manual_seed(0)
    model = RewardModel()
    weights = {
        name: tensor for name, tensor in read_tensors(encoder_path).items() if name.startswith("encoder.")
    }
    model.load_trained(weights)
    configure_layers(model, resolve_precision("auto", model.device), is_frozen=True)
    sources, held_out_items = read_sources(data_directory, work_directory)
    fit_head(model.head, sources, cache_vectors(model, {}), step_count, learning_rate)
    weights |= {name: tensor.half() for name, tensor in model.head.state_dict(prefix="head.").items()}
    write_tensors(output_path, weights)
    report_fit(model, held_out_items)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"malformed": write_malformed, "encoder": train_encoder, "head": train_head}
    )
