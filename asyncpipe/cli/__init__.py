"""The command line. It exits with 0, with 1 for damaged data or an error, and with 2 if misused."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from asyncpipe import arguments
from asyncpipe.cli.data import READERS, hint_for, peek, verify
from asyncpipe.cli.index import index
from asyncpipe.cli.profile import profile
from asyncpipe.errors import Error, escaped

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.pop("command")(**options)
        sys.stdout.flush()
    except Error as error:
        print("asyncpipe:", *map(escaped, f"{error}{hint_for(error)}".split("\n")), file=sys.stderr)
        return 1
    except BrokenPipeError:  # As under `head`. Python flushes once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("asyncpipe", description="Look at data and pipelines.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (peek, verify, index, profile):
        about = command.__doc__
        added = commands.add_parser(command.__name__, help=about, description=about)
        added.set_defaults(command=command)
    peeking, verifying, indexing, profiling = commands.choices.values()
    for each in (peeking, verifying, indexing):
        each.add_argument(
            "urls", nargs="+", metavar="URL", type=_url, help="a file, folder, glob or brace range"
        )
        each.add_argument("--format", choices=READERS, help="by default, from each file's name")
        each.add_argument("--encoding", type=_encoding, help="of JSON, CSV and lines")
        each.add_argument(
            "--no-parse", dest="parse", action="store_false", help="as read_tfrecord(parse=False)"
        )
        each.add_argument(
            "--option",
            dest="options",
            action="append",
            default=[],
            type=_option,
            metavar="NAME=VALUE",
            help="a storage option, such as anon=true",
        )
    for each in (peeking, verifying):
        each.add_argument(
            "--no-decode", dest="decode", action="store_false", help="leave fields as bytes"
        )
    peeking.add_argument("-n", "--count", type=_positive, default=3, help="samples to show (3)")
    indexing.add_argument("--dir", type=_url, help="a folder or URL. By default, your cache folder")
    indexing.add_argument("--skip", action="store_true", help='as on_error="skip"')
    indexing.add_argument("--fields", action="append", metavar="FIELD", help="as in read_tar()")
    indexing.add_argument("--match", action="append", metavar="GLOB", help="as in read_archive()")
    indexing.add_argument("--columns", action="append", metavar="NAME", help="of a table")
    profiling.add_argument(
        "target", metavar="MODULE:PIPELINE", help="a pipeline, or a function that makes one"
    )
    profiling.add_argument("--seconds", type=_positive, default=10, help="how long to run it (10)")
    profiling.add_argument("--trace", metavar="FILE", help="write a trace for Perfetto")
    return parser


def _url(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _encoding(text: str) -> str | None:
    try:
        return arguments.encoding(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(*error.args) from None


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _option(text: str) -> tuple[str, str | bool]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write it as NAME=VALUE")
    return name, {"true": True, "false": False}.get(value.lower(), value)
