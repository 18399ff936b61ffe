"""Training and decoding throughput compared with OpenNMT-py and ParlAI, with the same tokens, sizes and threads."""

import itertools
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import ndg_rl
from benchmarks.clock import Workload, estimate_max_throughput, measure_throughputs
from benchmarks.peers.export import export_dataset, sample_validation_dialogues
from ndg_rl.corpus import Dialogue
from ndg_rl.evaluation.perplexity import dialogue_losses
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.kernels.precision import resolve_precision
from ndg_rl.models.config import ModelConfig, PretrainSettings
from ndg_rl.models.model import Model
from ndg_rl.pretraining.loop import Pretrainer
from ndg_rl.terminal import log_message

ResultRow = tuple[str, float, str, float, float | None]
"""The workload's name, ndg_rl's throughput, the baseline's name and throughput, and ndg_rl's maximum throughput."""

PEER_SCRIPTS = {"OpenNMT-py": "opennmt.py", "ParlAI": "parlai_peer.py"}
# For each decoder: ndg_rl's options, the peers' flags, and the message counts of ndg_rl, OpenNMT-py and ParlAI.
DECODERS = {
    "sampling": ({"decode": "sample"}, "--method sample", (2048, 2048, 512)),
    "beam 10": ({"decode": "beam", "beam_width": 10}, "--method beam --width 10", (512, 512, 64)),
    "beam 200": ({"decode": "beam", "beam_width": 200}, "--method beam --width 200", (48, 48, 6)),
    "MMI-bidi 200": ({"decode": "mmi-bidi"}, "--method beam --width 200 --rerank", (32, 16, 4)),
}
_ALL_MODELS, _FORWARD_ONLY = "all three models", "forward model only"
# The peers train only a forward model. By default, ndg_rl uses a third of the turns for its other two models.
TRAINING_SETTINGS = {
    _ALL_MODELS: PretrainSettings(),
    _FORWARD_ONLY: PretrainSettings(backward_share=0, blank_share=0),
}
_STEP_VARIANTS = {
    "": {},
    ", exact softmax": {"shortlist": ModelConfig().vocab_size},
    ", batches of 8,192": {"batch_tokens": 8192},
}
_VALIDATION_INTERVAL = 50

LearningCurve = list[tuple[float, float]]
"""Pairs of training time in seconds and validation perplexity."""


class PeerRunner:
    def __init__(self, python_path: Path, work_directory: Path) -> None:
        self.python_path, self.work_directory = python_path, work_directory

    def __call__(self, peer: str, subcommand: str, flags: str) -> dict:
        script = Path(__file__).parent / "peers" / PEER_SCRIPTS[peer]
        process = subprocess.run(
            [self.python_path, script, subcommand, self.work_directory, *flags.split()],
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise RuntimeError(
                f"`{script.name} {subcommand}` exited with status {process.returncode}; expected 0:\n"
                f"{process.stderr[-2000:]}"
            )
        return json.loads(process.stdout.splitlines()[-1])


def _build_training_workload(trainer: Pretrainer) -> Workload:
    batches = enumerate(trainer.iterate_batches())

    def run_step() -> int:
        step_index, (epoch, _, chunk_indices) = next(batches)
        return trainer.run_optimizer_step(step_index, epoch, chunk_indices)[1]

    return run_step


def _build_decoding_workload(model: Model, messages: list[str], options: dict) -> Workload:
    agent, histories = ndg_rl.load_agent(model=model, **options), [[message] for message in messages]
    return lambda: len(agent.reply(histories))


def _measure_learning_curve(
    trainer: Pretrainer, dialogues: list[Dialogue], target_perplexity: float, max_seconds: float
) -> LearningCurve:
    """Train until the perplexity on `dialogues` reaches `target_perplexity`, or for at most `max_seconds`."""
    run_step, curve = _build_training_workload(trainer), [(0.0, math.inf)]
    while curve[-1][0] < max_seconds and curve[-1][1] > target_perplexity:
        start_time = time.perf_counter()
        for _ in range(_VALIDATION_INTERVAL):
            run_step()
        elapsed_seconds = curve[-1][0] + time.perf_counter() - start_time
        model = Model(trainer.averaged_network, trainer.tokenizer, trainer.description)
        curve.append((elapsed_seconds, dialogue_losses(model, dialogues).perplexity().value))
    return curve[1:]


def find_time_to_perplexity(curve: LearningCurve, target_perplexity: float) -> float:
    return next((seconds for seconds, perplexity in curve if perplexity <= target_perplexity), math.inf)


def _benchmark_training(
    trainers: dict[str, Pretrainer], data_directory: Path, peer_results: dict[str, dict], seconds: float
) -> Iterator[ResultRow]:
    """Compare the time to reach the best peer's halfway and minimum perplexities, and the tokens per second."""
    min_perplexity, best_peer = min(
        (point[1], peer) for peer, result in peer_results.items() for point in result["curve"]
    )
    peer_curve, dialogues = peer_results[best_peer]["curve"], sample_validation_dialogues(data_directory)
    curves = {
        name: _measure_learning_curve(trainer, dialogues, min_perplexity, peer_curve[-1][0])
        for name, trainer in trainers.items()
    }
    for name, curve in ({best_peer: peer_curve} | curves).items():
        points = (f"{perplexity:.1f} at {elapsed_seconds:.0f} s" for elapsed_seconds, perplexity in curve)
        log_message(f"Validation perplexity of {name}: " + ", ".join(points))
    for target_perplexity, (name, curve) in itertools.product(
        (peer_curve[(len(peer_curve) - 1) // 2][1], min_perplexity), curves.items()
    ):
        rate, peer_rate = (
            3600 / find_time_to_perplexity(points, target_perplexity) for points in (curve, peer_curve)
        )
        yield f"runs an hour to perplexity {target_perplexity:.0f}, {name}", rate, best_peer, peer_rate, None
    fastest_peer = max(peer_results, key=lambda peer: peer_results[peer]["tokens_per_second"])
    trainer, peer_rate = trainers[_FORWARD_ONLY], peer_results[fastest_peer]["tokens_per_second"]
    for name, overrides in _STEP_VARIANTS.items():
        trainer.settings = replace(TRAINING_SETTINGS[_FORWARD_ONLY], **overrides)
        workload = _build_training_workload(trainer)
        yield (
            f"supervised target tokens{name}",
            *measure_throughputs(workload, seconds=4 * seconds),
            fastest_peer,
            peer_rate,
            estimate_max_throughput(workload, 1),
        )


def _benchmark_decoding(
    model: Model, run_peer: PeerRunner, messages: list[str], seconds: float
) -> Iterator[ResultRow]:
    for name, (options, flags, (message_count, *peer_message_counts)) in DECODERS.items():
        batch = list(itertools.islice(itertools.cycle(messages), message_count))
        workload = _build_decoding_workload(model, batch, options)
        (rate,), max_rate = (
            measure_throughputs(workload, seconds=seconds),
            estimate_max_throughput(workload, 0),
        )
        peer_results = {
            peer: run_peer(peer, "decode", f"{flags} --messages {peer_message_count}")
            for peer, peer_message_count in zip(PEER_SCRIPTS, peer_message_counts, strict=True)
        }
        peer_rate, peer = max(
            (result["messages"] / result["seconds"], peer) for peer, result in peer_results.items()
        )
        yield f"{name}: messages", rate, peer, peer_rate, max_rate

    def run_self_play() -> int:
        return 8 * len(ndg_rl.envs.simulate(count=256, model=model, reward="question", stop=False))

    peer_rate = run_peer("ParlAI", "selfchat", "--utterances 160")["utterances_per_second"]
    (rate,) = measure_throughputs(run_self_play, seconds=seconds)
    yield "self-play utterances", rate, "ParlAI", peer_rate, estimate_max_throughput(run_self_play, 0)


def benchmark_peers(
    data_directory: Path, python_path: Path, training_seconds: dict[str, float], seconds: float
) -> Iterator[ResultRow]:
    """Yield the training and decoding results. `python_path` is the interpreter of the peers' environment.

    ndg_rl decodes after training to the best peer's perplexity, so that the replies are comparable.
    """
    ranks = Ranks("cpu")
    precision = resolve_precision("auto", ranks.device)
    trainers = {
        name: Pretrainer(data_directory, ModelConfig(), settings, None, ranks, precision)
        for name, settings in TRAINING_SETTINGS.items()
    }
    trainer = trainers[_ALL_MODELS]
    with tempfile.TemporaryDirectory() as work_directory:
        run_peer = PeerRunner(python_path, Path(work_directory))
        messages = export_dataset(data_directory, trainer.tokenizer, work_directory).messages
        peer_results = {
            peer: run_peer(peer, "train", f"--seconds {training_seconds[peer]}") for peer in PEER_SCRIPTS
        }
        yield from _benchmark_training(trainers, data_directory, peer_results, seconds)
        description = replace(trainer.description, dull_replies=("Yes.",))
        model = Model(trainer.averaged_network, trainer.tokenizer, description)
        yield from _benchmark_decoding(model, run_peer, messages, seconds)
