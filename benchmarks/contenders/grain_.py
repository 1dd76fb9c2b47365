import grain
from absl import flags
from rows import Ready
from workloads import BATCH

from contenders.common import Objects, urls

flags.FLAGS.mark_as_parsed()


def batches(row, root, setting):
    where, count = setting.split()
    source = Ready(row.count) if row.kind == "ready" else Objects(urls(row, root), row.work)
    samples = grain.MapDataset.source(source).shuffle(seed=0)
    if where == "threads":
        return samples.to_iter_dataset(grain.ReadOptions(int(count), 500)).batch(BATCH)
    dataset = samples.to_iter_dataset(grain.ReadOptions(0, 0)).batch(BATCH)
    return dataset.mp_prefetch(grain.MultiprocessingOptions(int(count), per_worker_buffer_size=2))
