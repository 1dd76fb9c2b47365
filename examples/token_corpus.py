"""Tokenizes two JSONL corpora once, and trains a tiny model on a blend of their windows.

python token_corpus.py tokenize "web/*.jsonl.zst" "books/*.jsonl" out
torchrun --nproc-per-node=2 token_corpus.py train out --steps 100
torchrun --nproc-per-node=3 token_corpus.py train out     (goes on from the last checkpoint)
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import asyncpipe as ap

END_OF_TEXT = 256
LENGTH = 64
SAVE_EVERY = 50


def tokenize(document: dict[str, Any]) -> list[int]:
    """Bytes stand in for a real tokenizer, such as that of pretraining.py."""
    return [*document["text"].encode(), END_OF_TEXT]


def prepare(jsonl: str, folder: Path) -> None:
    documents = ap.files(jsonl).read_jsonl().map(tokenize, executor="process")
    shards = ap.run(documents.write_tokens(folder / "%05d.bin", overwrite=True))
    print(f"{sum(shard.size or 0 for shard in shards):,} bytes of tokens in {folder}")


def batches(folder: Path) -> ap.Pipeline[Any]:
    # A window has one more token than the model sees, and shares that one with the next window.
    web = ap.tokens(folder / "web", length=LENGTH + 1, stride=LENGTH)
    books = ap.tokens(folder / "books", length=LENGTH + 1, stride=LENGTH)
    return ap.mix([web.shuffle(), books.shuffle()], [0.75, 0.25]).batch(8).collate()


def loss_of(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    logits = model(windows[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train(folder: Path, steps: int | None) -> None:
    """For one epoch, or until `steps` have been taken in all."""
    dist.init_process_group("gloo")
    layers = nn.Sequential(nn.Embedding(END_OF_TEXT + 1, 32), nn.Linear(32, END_OF_TEXT + 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    dataset = batches(folder).to_torch(seed=0)
    path, step = folder / "checkpoint.pt", 0

    def save() -> None:
        data = dataset.gather_state_dicts()  # Every rank calls it.
        if dist.get_rank() == 0:
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**states, "data": data, "step": step}, path.with_suffix(".part"))
            os.replace(path.with_suffix(".part"), path)
            print(f"saved at step {step}")

    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        dataset.load_state_dict(saved["data"])
        step = saved["step"]
    with dataset:
        for windows in dataset if dataset.epoch == 0 else ():
            loss = loss_of(model, windows) * (not dataset.is_padding)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if steps is not None and step >= steps:
                break
            if step % SAVE_EVERY == 0:
                save()
        save()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    first, second = commands.add_parser("tokenize"), commands.add_parser("train")
    first.add_argument("web")
    first.add_argument("books")
    for command in (first, second):
        command.add_argument("folder", type=Path)
    second.add_argument("--steps", type=int)
    args = parser.parse_args()
    if args.command == "tokenize":
        prepare(args.web, args.folder / "web")
        prepare(args.books, args.folder / "books")
    else:
        train(args.folder, args.steps)
