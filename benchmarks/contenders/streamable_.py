from rows import nothing
from streamable import stream
from workloads import BATCH


def batches(row, root, setting):
    at_once = int(setting)
    numbers = stream(range(row.count)).map(nothing, concurrency=at_once)
    return numbers.map(nothing, concurrency=at_once).group(BATCH)
