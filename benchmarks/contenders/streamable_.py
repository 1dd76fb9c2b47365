from rows import nothing
from streamable import stream
from workloads import BATCH


def batches(row, root, setting):
    first, at_once = row.first
    return stream(range(row.count)).map(first, concurrency=at_once or 1).map(nothing).group(BATCH)
