"""Arrow IPC files and streams for tests."""

import pyarrow as pa

KINDS = ["stream", "file"]


def arrow_bytes(data, kind="stream", batch_rows=None, **options):
    """`data` is a table, a list of rows, or a list of record batches."""
    if isinstance(data, list) and not (data and isinstance(data[0], pa.RecordBatch)):
        data = pa.Table.from_pylist(data)
    batches = data.to_batches(batch_rows) if isinstance(data, pa.Table) else data
    schema = data.schema if isinstance(data, pa.Table) else batches[0].schema
    sink, new = pa.BufferOutputStream(), getattr(pa.ipc, f"new_{kind}")
    with new(sink, schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def message_ends(stream):
    """The offset after each message of a stream, the schema first."""
    source = pa.BufferReader(stream)
    return [source.tell() for _ in pa.ipc.MessageReader.open_stream(source)]


def changing_dictionaries(count, rows=3, replaced_every=None):
    """Record batches whose dictionaries grow, and now and then start again."""
    batches, words = [], []
    for number in range(count):
        words = [] if replaced_every and not number % replaced_every else words
        words = [*words, f"word {number}"]
        indices = pa.array([(len(words) - 1 - n) % len(words) for n in range(rows)], "int16")
        column = pa.DictionaryArray.from_arrays(indices, words)
        fixed = pa.DictionaryArray.from_arrays([n % 2 for n in range(rows)], [10, 20])
        nested = pa.ListArray.from_arrays(list(range(rows + 1)), column)
        numbers = range(number * rows, (number + 1) * rows)
        columns = {"n": list(numbers), "word": column, "fixed": fixed, "nested": nested}
        batches.append(pa.record_batch(columns))
    return batches
