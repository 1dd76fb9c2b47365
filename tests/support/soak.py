"""Kills workers, fails requests and resumes, and checks every sample against an undisturbed run."""

import argparse
import contextlib
import json
import logging
import random
import time
import zlib
from collections import Counter

import numpy as np
import psutil
from helpers import noise, plain, shard_bytes
from servers import Server

import asyncpipe as ap

# More than the workers hold, so that no sample is there for two deaths and takes the blame.
STEPS_BETWEEN_KILLS = 70


def augment(sample):
    data = sample["bin"] if isinstance(sample, dict) else sample
    pixels = np.frombuffer(data, np.uint8).repeat(20) ^ ap.rng().integers(256, dtype=np.uint8)
    return zlib.crc32(data), random.random(), pixels


def pipeline(server):
    storage = ap.Storage(timeout=0.5, retries=30)
    shards = [server.put(f"{n}.tar", shard_bytes(n, 30, 1000)) for n in range(16)]
    objects = [server.put(f"{n}.bin", noise(1000, 100 + n)) for n in range(200)]
    parts = [
        ap.files(shards, storage=storage).shuffle().read_tar().shuffle(50),
        ap.files(objects, storage=storage).shuffle().read_bytes(),
    ]
    samples = ap.mix(parts, [2, 1]).map(augment, executor="process", concurrency=2)
    return samples.batch(4).collate(to="numpy")


def summary(batch):
    return plain(batch[:2]), zlib.crc32(batch[2])


def kill_one(dice, others):
    """A worker, or now and then the template, of the disturbed loader."""
    for template in set(psutil.Process().children()) - others:
        with contextlib.suppress(psutil.NoSuchProcess):
            workers = template.children()
            (dice.choice(workers) if workers and dice.random() < 0.8 else template).kill()
            return 1
    return 0


def soak(seconds, seed):
    """Runs whole epochs, at least one, and returns how much of each kind of thing happened."""
    dice, counts, deadline = random.Random(seed), Counter(), time.monotonic() + seconds
    with Server() as calm, Server() as rough, pipeline(calm).loader(seed=seed) as undisturbed:
        pipe, faults = pipeline(rough), rough.fail_at_random(0.05)
        expected = list(map(summary, undisturbed))
        others = set(psutil.Process().children())
        loader, step, calm_steps = pipe.loader(seed=seed), 0, 0
        try:
            while True:
                for batch in loader:
                    assert summary(batch) == expected[step], (seed, counts["epochs"], step)
                    step, calm_steps = step + 1, calm_steps + 1
                    counts["samples"] += len(batch[0])
                    if calm_steps > STEPS_BETWEEN_KILLS and dice.random() < 0.2:
                        counts["kills"] += kill_one(dice, others)
                        calm_steps = 0
                    if dice.random() < 0.015:
                        state = json.dumps(loader.state_dict())
                        loader.close()
                        loader = pipe.loader()
                        loader.load_state_dict(json.loads(state))
                        counts["resumes"] += 1
                        break
                else:
                    assert step == len(expected), (seed, counts["epochs"], step)
                    counts["epochs"] += 1
                    if time.monotonic() >= deadline:
                        return counts + Counter(faults=len(faults))
                    expected, step = list(map(summary, undisturbed)), 0
                    del calm.requests[:], rough.requests[:]
        finally:
            loader.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    args = parser.parse_args()
    logging.basicConfig()
    print(f"seed {args.seed}", flush=True)
    counts = soak(60 * args.minutes, args.seed)
    print("All as undisturbed:", ", ".join(f"{n:,} {kind}" for kind, n in counts.items()))
