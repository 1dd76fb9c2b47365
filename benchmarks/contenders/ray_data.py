"""Ray is started before the clock is."""

import os
from pathlib import Path

import ray
from workloads import BATCH

from contenders.common import shuffled, stacked, urls

# Without this file in its home, Ray asks the clouds' metadata addresses where it is running.
os.environ["HOME"] = os.environ["RAY_TMPDIR"]
Path.home().joinpath("ray_bootstrap_config.yaml").write_text("{}")
ray.init(
    address="local", include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1"
)
ray.data.DataContext.get_current().enable_progress_bars = False


def batches(row, root, setting):
    work = row.work
    if row.kind == "jsonl":
        samples = ray.data.read_json(urls(row, root), lines=True).map_batches(
            lambda rows: {"x": stacked(work, [{"text": text} for text in rows["text"]])},
            batch_size=BATCH,
        )
    else:
        samples = ray.data.read_binary_files(shuffled(urls(row, root))).map_batches(
            lambda rows: {"x": stacked(work, rows["bytes"])}, batch_size=BATCH
        )
    for batch in samples.iter_batches(batch_size=BATCH):
        yield batch["x"]
