"""Turns a `tf.Example` or `tf.SequenceExample` into a dict, with protobuf's own parser.

A feature is always a list, and nothing in a file says that it holds just one value in every record.
So only the user's `features=` makes single values, and no type follows from a length.
"""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np

from asyncpipe.errors import FormatError, MissingPackageError
from asyncpipe.formats.records import BadRecord
from asyncpipe.formats.tfrecord import record_at

_KINDS = {"bytes": "bytes_list", "str": "bytes_list", "float": "float_list", "int": "int64_list"}
_TYPES = {"bytes_list": "bytes", "float_list": "float", "int64_list": "int"}
_DTYPES: dict[str, Any] = {"float_list": np.dtype(np.float32), "int64_list": np.dtype(np.int64)}
_SHORT_LIST = 48  # Up to here, NumPy converts a Python list faster than protobuf's own.
_SHOWN_NAMES = 40
# Each message's fields, as (name, number, type, repeats). An Example is a SequenceExample with only
# a context. Maps are declared as the lists of entries that they are stored as, which is quicker.
_MESSAGES = {
    "BytesList": [("value", 1, "BYTES", True)],
    "FloatList": [("value", 1, "FLOAT", True)],
    "Int64List": [("value", 1, "INT64", True)],
    "Feature": [
        ("bytes_list", 1, "BytesList", False),
        ("float_list", 2, "FloatList", False),
        ("int64_list", 3, "Int64List", False),
    ],
    "NamedFeature": [("key", 1, "STRING", False), ("value", 2, "Feature", False)],
    "Features": [("entries", 1, "NamedFeature", True)],
    "FeatureList": [("steps", 1, "Feature", True)],
    "NamedList": [("key", 1, "STRING", False), ("value", 2, "FeatureList", False)],
    "FeatureLists": [("entries", 1, "NamedList", True)],
    "Record": [("context", 1, "Features", False), ("lists", 2, "FeatureLists", False)],
}


@dataclass(frozen=True)
class FeatureType:
    """One entry of `features=`."""

    name: str
    element: str  # A key of `_KINDS`.
    depth: int  # How many `list[...]` are around it.
    optional: bool

    def __str__(self) -> str:
        return f"{'list[' * self.depth}{self.element}{']' * self.depth}{' | None' * self.optional}"


def checked_features(features: Any) -> tuple[FeatureType, ...] | None:
    if features is None:
        return None
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise TypeError(
            'features must be a dict of types by name, such as {"image/encoded": bytes, "boxes": '
            f"list[float]}}, not {features!r:.80}."
        )
    if not features:
        raise ValueError("features is empty. Name some, or leave it out to get them all.")
    return tuple(_feature_type(name, given) for name, given in features.items())


def _feature_type(name: str, given: Any) -> FeatureType:
    inner, depth = given, 0
    choices = get_args(given) if get_origin(given) in (UnionType, Union) else ()
    if optional := len(choices) == 2 and NoneType in choices:
        inner = choices[choices[0] is NoneType]
    while get_origin(inner) is list and len(get_args(inner)) == 1 and depth < 2:
        (inner,), depth = get_args(inner), depth + 1
    if not any(inner is each for each in (bytes, str, int, float)):
        raise TypeError(
            f"The type of the feature {name!r} must be bytes, str, int or float, or a list of one "
            f"of them such as list[float], not {given!r:.80}."
        )
    return FeatureType(name, inner.__name__, depth, optional)


@cache
def _record_class() -> Any:
    """In a pool of its own, so that it can't clash with TensorFlow's in the same process."""
    try:
        descriptors, pools, factory = (
            importlib.import_module(f"google.protobuf.{module}")
            for module in ("descriptor_pb2", "descriptor_pool", "message_factory")
        )
    except ImportError as error:  # `need` would name the package "google".
        raise MissingPackageError("A tf.Example needs a package: pip install protobuf") from error
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind, repeats in fields:
            label = "LABEL_REPEATED" if repeats else "LABEL_OPTIONAL"
            field = message.field.add(name=field_name, number=number, label=label)
            field.type = getattr(field, "TYPE_MESSAGE" if kind in _MESSAGES else f"TYPE_{kind}")
            if kind in _MESSAGES:
                field.type_name = f".{kind}"
            if name == "Feature":
                field.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    (pool := pools.DescriptorPool()).Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Record"))


class ExampleParser:
    def __init__(self, features: tuple[FeatureType, ...] | None) -> None:
        self._features = features
        self._from_bytes = _record_class().FromString
        self._errors = importlib.import_module("google.protobuf.message").DecodeError, UnicodeError

    def parse(self, data: bytes, offset: int) -> dict[str, Any] | BadRecord:
        """`offset` is the record's, for an error."""
        try:
            plain, lists = self._features_in(data)
            both = plain.keys() & lists.keys() if lists else set()
            if both and self._features is not None:
                both &= {each.name for each in self._features}
            if both:
                raise FormatError(
                    f"has {min(both)!r} both in its context and as a feature list, and a dict has "
                    "room for one. Parse it yourself, after read_tfrecord(parse=False)"
                )
            if self._features is not None:
                return {each.name: _typed(each, plain, lists) for each in self._features}
            # Writers leave the order to chance, so sort it.
            return {
                name: _values(plain[name]) if name in plain else [*map(_values, lists[name])]
                for name in sorted(plain | lists)
            }
        except FormatError as error:
            return BadRecord(f"{record_at(offset)} {error.args[0]}.")

    def _features_in(self, data: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
        """The features by name, and the steps of each feature list."""
        try:
            record = self._from_bytes(data)
        except self._errors:
            raise _not_an_example(data) from None
        # Protobuf sets aside what it does not know, so most other messages would parse as empty.
        record.DiscardUnknownFields()
        known = record.SerializeToString()
        if known != data and len(known) != self._from_bytes(data).ByteSize():
            raise _not_an_example(data)
        plain = {entry.key: entry.value for entry in record.context.entries}
        entries = record.lists.entries if record.HasField("lists") else ()
        lists = {entry.key: entry.value.steps for entry in entries}
        # In a message that holds Examples, a whole feature would be taken for a name.
        if "\n" in "".join([*plain, *lists]):
            raise _not_an_example(data)
        return plain, lists


def _not_an_example(data: bytes) -> FormatError:
    return FormatError(
        f"is not a tf.Example or SequenceExample: it starts {data[:16]!r}. For the records' bytes, "
        "use read_tfrecord(parse=False)"
    )


def _values(feature: Any) -> Any:
    if (kind := feature.WhichOneof("kind")) is None:
        return []
    values = getattr(feature, kind).value
    return values[:] if kind == "bytes_list" else _array(values, kind)


def _array(values: Any, kind: str) -> Any:
    return np.array(values[:] if len(values) <= _SHORT_LIST else values, _DTYPES[kind])


def _typed(wanted: FeatureType, plain: dict[str, Any], lists: dict[str, Any]) -> Any:
    name, depth = wanted.name, wanted.depth
    if name in plain:
        if depth == 2:
            raise _misfit(wanted, "which is no feature list of a SequenceExample")
        return _converted(wanted, plain[name], depth, wanted.optional)
    if name in lists:
        if not depth:
            raise _misfit(wanted, "which is a feature list, with values for each step")
        steps = [_converted(wanted, step, depth - 1, False) for step in lists[name]]
        return steps if depth == 2 else _listed(wanted, steps)
    if not wanted.optional:
        names = sorted(plain | lists)
        shown = ", ".join(
            [*map(repr, names[:_SHOWN_NAMES]), *["..."] * (len(names) > _SHOWN_NAMES)]
        )
        raise FormatError(
            f"has no feature {name!r}. It has {shown or 'none'}. If a record may lack it, give its "
            f"type as {wanted} | None"
        )
    return None if not depth else [] if depth == 2 else _listed(wanted, [])


def _converted(wanted: FeatureType, feature: Any, depth: int, may_be_none: bool) -> Any:
    kind = _KINDS[wanted.element]
    if (found := feature.WhichOneof("kind")) != kind and found and getattr(feature, found).value:
        raise _misfit(wanted, f"which holds {_TYPES[found]}")
    values = getattr(feature, kind).value
    if wanted.element == "str":
        try:
            values = [value.decode() for value in values]
        except UnicodeError:
            raise _misfit(wanted, "which holds bytes that are not UTF-8 text") from None
    if depth:
        return _listed(wanted, values)
    if len(values) == 1:
        return np.float32(values[0]) if wanted.element == "float" else values[0]
    if values or not may_be_none:
        raise _misfit(wanted, f"which has {len(values)} values where that type has one")
    return None


def _listed(wanted: FeatureType, values: Any) -> Any:
    kind = _KINDS[wanted.element]
    return values[:] if kind == "bytes_list" else _array(values, kind)


def _misfit(wanted: FeatureType, why: str) -> FormatError:
    return FormatError(f"does not fit features=: it gives {wanted} for {wanted.name!r}, {why}")
