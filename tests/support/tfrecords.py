"""TFRecord files, with the messages and checksums of the `tfrecord` package."""

import struct

from tfrecord.writer import TFRecordWriter

_KINDS = {bytes: "byte", float: "float", int: "int"}


def example(**features):
    """Each feature is a list that is not empty."""
    typed = {name: (values, _KINDS[type(values[0])]) for name, values in features.items()}
    return TFRecordWriter.serialize_tf_example(typed)


def tfrecord_bytes(records):
    parts = (part for data in records for part in (struct.pack("<Q", len(data)), data))
    return b"".join(part + TFRecordWriter.masked_crc(part) for part in parts)
