"""Compare training throughput and peak memory with TRL's GRPOTrainer: python -m benchmarks.against_trl

Both trainers use the same model, dtype, trained layers, prompts, reward, KL weight, micro-batch and threads. An update
is 8 prompts with 4 replies each, and one gradient step. Each trainer runs in its own process. Time is CPU time, so
other jobs on the machine have little effect; set OMP_NUM_THREADS=1 to exclude the spinning of idle threads.
"""

import functools
import multiprocessing
import resource
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tyro

import ndg_rl
from ndg_rl.agents.resolution import resolve_settings
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.trainer import Trainer
from ndg_rl.decoding.language_agent import ChatSettings
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.kernels.precision import DTYPES, resolve_precision
from ndg_rl.terminal import log_message, print_table

MESSAGES_PATH = Path(__file__).parents[1] / "recipes" / "everyday_messages.txt"
MICRO_BATCH_SIZE = 16
SHARED_SETTINGS = {
    "data": MESSAGES_PATH,
    "max_turns": 1,
    "batch": 32,
    "minibatch": 32,
    "candidates": 4,
    "greedy_candidate": "off",
    "temperature": 0.8,
    "kl_weight": 0.05,
    # At this rate the policies barely change, so the replies of both trainers keep their lengths.
    "learning_rate": 1e-6,
}


class UpdateRecord(NamedTuple):
    cpu_seconds: float
    """The process's CPU time at the end of the update."""
    tokens_per_reply: float


def score_checksum(turn: Any) -> float:
    """Return a reward that costs nothing and differs between texts, so that no group's gradient pass is skipped."""
    return zlib.crc32(turn.text.encode()) / 2**32


def run_ndg_rl(settings: TrainSettings, update_count: int) -> list[UpdateRecord]:
    trainer, records = Trainer(settings, Ranks(), score_checksum), []
    trainer.policy.micro_batch_size = MICRO_BATCH_SIZE
    for update_index in range(update_count):
        metrics = trainer.run_update(update_index)
        records.append(UpdateRecord(time.process_time(), metrics["length"]))
    return records


def run_trl(settings: TrainSettings, update_count: int, use_checkpointing: bool) -> list[UpdateRecord]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoConfig, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    records: list[UpdateRecord] = []

    class RecordingCallback(TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            if token_count := logs.get("completions/mean_length"):
                records.append(UpdateRecord(time.process_time(), token_count))

    model, system_message = (
        settings.policy.removeprefix("hf:"),
        {"role": "system", "content": ChatSettings.system},
    )
    prompts = [
        {"prompt": [system_message, {"role": "user", "content": message}]}
        for message in MESSAGES_PATH.read_text().splitlines()
    ]
    layer_indices = range(AutoConfig.from_pretrained(model).num_hidden_layers)[
        -(settings.trained_layers or 0) :
    ]
    lora_config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank,
        target_modules=rf".*\.({'|'.join(map(str, layer_indices))})\..*_proj",
    )
    dtype = DTYPES[resolve_precision(settings.precision, torch.device("cpu"))]
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = GRPOConfig(
            output_directory,
            max_steps=update_count,
            per_device_train_batch_size=MICRO_BATCH_SIZE,
            gradient_accumulation_steps=settings.batch // MICRO_BATCH_SIZE,
            num_generations=settings.candidates,
            max_completion_length=settings.reply_tokens,
            temperature=settings.temperature,
            beta=settings.kl_weight,
            learning_rate=settings.learning_rate,
            model_init_kwargs={"dtype": dtype},
            activation_checkpointing=use_checkpointing,
            bf16=dtype is torch.bfloat16,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model,
            ndg_rl.trl_reward(score_checksum),
            arguments,
            train_dataset=Dataset.from_list(prompts),
            peft_config=lora_config,
            callbacks=[RecordingCallback()],
        ).train()
    return records


TRAINERS = {
    "ndg_rl": run_ndg_rl,
    "trl": functools.partial(run_trl, use_checkpointing=False),
    "trl_checkpointing": functools.partial(run_trl, use_checkpointing=True),
}


def measure_trainer(
    trainer_name: str, settings: TrainSettings, update_count: int
) -> tuple[float, float, float]:
    """Return the replies per CPU second, the tokens per reply and the peak GiB, after one warm-up update."""
    first_record, *records = TRAINERS[trainer_name](settings, update_count + 1)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return (
        len(records) * settings.batch / (records[-1].cpu_seconds - first_record.cpu_seconds),
        sum(record.tokens_per_reply for record in records) / len(records),
        peak_bytes / 2**30,
    )


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    updates: int = 10,
    trained_layers: int | None = 8,
    trainers: tuple[str, ...] = tuple(TRAINERS),
) -> None:
    """Measure each of `trainers`, with an adapter that is trained in the top `trained_layers`, or in all if None."""
    settings, _ = resolve_settings(
        None, policy=f"hf:{model}", trained_layers=trained_layers, **SHARED_SETTINGS
    )
    rows = []
    for trainer_name in trainers:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            results = executor.submit(measure_trainer, trainer_name, settings, updates).result()
        rows.append((trainer_name, *(f"{value:.2f}" for value in results)))
        log_message(" ".join(rows[-1]))
    columns = ("", "replies per CPU second", "tokens per reply", "peak GiB")
    print_table(f"{model}, {torch.get_num_threads()} threads", columns, rows)


if __name__ == "__main__":
    tyro.cli(main)
