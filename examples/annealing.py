"""Trains a tiny model on a blend that is annealed. A later run may change the blend and the batch.

Each corpus is a folder of JSONL files, with its weight at first and its weight once annealed.

torchrun --nproc-per-node=2 annealing.py run.pt --corpus web 9 1 --corpus code 1 9 --batch 4
(kill it at any time)
torchrun --nproc-per-node=3 annealing.py run.pt --corpus web 9 1 --corpus code 1 9 \
    --corpus books 3 3 --batch 6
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
LENGTH = 256


def tokenize(document: dict[str, Any]) -> dict[str, list[int]]:
    """Bytes stand in for a real tokenizer, such as that of pretraining.py."""
    tokens = [*document["text"].encode(), END_OF_TEXT]
    return {"input_ids": tokens, "labels": tokens}


def batches(args: argparse.Namespace) -> ap.Pipeline[Any]:
    corpora, early, late = {}, {}, {}
    for folder, at_first, annealed in args.corpus:
        corpora[folder] = ap.files(f"{folder}/*.jsonl").shuffle().read_jsonl().map(tokenize)
        early[folder], late[folder] = float(at_first), float(annealed)
    blend = ap.mix(corpora, early, schedule={args.anneal_at: late}, size="input_ids")
    rows = blend.shuffle(50).pack(LENGTH, pad=0, buffer=50)
    return rows.batch(args.batch).collate(cu_seqlens=True)


def loss_of(model: nn.Module, batch: dict[str, Any]) -> torch.Tensor:
    logits = model(batch["input_ids"][:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())


def train(args: argparse.Namespace) -> None:
    """For one epoch."""
    dist.init_process_group("gloo")
    layers = nn.Sequential(nn.Embedding(END_OF_TEXT + 1, 32), nn.Linear(32, END_OF_TEXT + 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    dataset, path, step = batches(args).to_torch(seed=0), args.checkpoint, 0

    def save() -> None:
        data = dataset.gather_state_dicts()  # Every rank calls it.
        if dist.get_rank() == 0:
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**states, "data": data, "step": step}, path.with_suffix(".part"))
            os.replace(path.with_suffix(".part"), path)
            print(f"saved at step {step}: {dataset.stats().inputs.get('mix')}")

    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        dataset.load_state_dict(saved["data"], allow=("mix", "batch"))
        step = saved["step"]
    with dataset:
        for batch in dataset if dataset.epoch == 0 else ():
            loss = loss_of(model, batch) * (not dataset.is_padding)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if (step := step + 1) % args.save_every == 0:
                save()
        save()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    corpus = ("FOLDER", "WEIGHT", "ANNEALED")
    parser.add_argument("--corpus", nargs=3, metavar=corpus, action="append", required=True)
    parser.add_argument("--anneal-at", type=int, default=10**6, help="tokens, over all ranks")
    parser.add_argument("--batch", type=int, default=8, help="rows on each rank")
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    train(parser.parse_args())
