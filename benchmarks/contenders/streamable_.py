from async_work import FUNCTIONS, nothing
from streamable import stream
from workloads import BATCH


def batches(row, root, setting):
    first, at_once = row.first
    numbers = stream(range(row.count)).map(FUNCTIONS[first], concurrency=at_once or 1)
    return numbers.map(nothing).group(BATCH)
