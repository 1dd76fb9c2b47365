"""Process-wide settings that affect results, but that reading a job's code would not find.

A worker applies each one once it has imported the setting's module. It imports none just for that.
"""

import _locale
import importlib
import pickle
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, reduce
from types import ModuleType
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

from asyncpipe.bridge.shipping.import_hook import Execute, ImportHook
from asyncpipe.bridge.transport.serialization import dump_value

P = ParamSpec("P")
T = TypeVar("T")
Values: TypeAlias = dict[tuple[str, str], Any]  # By module and name. Only built-in types.


class _Setting(NamedTuple):
    get: Callable[[Any], Any]  # Each is given the module.
    set: Callable[[Any, Any], object]


def _attributes(*paths: str) -> dict[str, _Setting]:
    def setting(*steps: str) -> _Setting:
        def get(module: Any) -> Any:
            value = reduce(getattr, steps, module)
            return getattr(value, "value", value)  # A plain int for an IntEnum.

        return _Setting(get, lambda m, v: setattr(reduce(getattr, steps[:-1], m), steps[-1], v))

    return {path: setting(*path.split(".")) for path in paths}


def _functions(*names: str) -> dict[str, _Setting]:
    def setting(getter: str, setter: str) -> _Setting:
        return _Setting(lambda m: getattr(m, getter)(), lambda m, v: getattr(m, setter)(v))

    return {name: setting(name, name.replace("get", "set", 1)) for name in names}


def _bomb_action(image: Any) -> str | None:
    """Pillow's own advice for refusing large images is to make this warning an error."""
    filters = (each for each in warnings.filters if each[2] is image.DecompressionBombWarning)
    return next((each[0] for each in filters), None)


_CUDNN = ("enabled", "deterministic", "benchmark", "allow_tf32")
_REGISTRIES = ("OPEN", "SAVE", "SAVE_ALL", "DECODERS", "ENCODERS")


def _plugins(_: Any) -> bytes:
    """The formats that other packages have registered with Pillow, such as HEIF."""
    image, found = sys.modules.get("PIL.Image"), {}
    for registry in _REGISTRIES if image else ():
        for name, entry in list(getattr(image, registry).items()):
            code = entry[0] if registry == "OPEN" else entry
            if not str(getattr(code, "__module__", "")).startswith("PIL."):
                found[registry, name] = entry
    if not (image and found):
        return b""
    formats = {name for _, name in found}
    found |= {("MIME", name): image.MIME[name] for name in sorted(formats & image.MIME.keys())}
    found |= {("EXTENSION", end): name for end, name in image.EXTENSION.items() if name in formats}
    return dump_value(found)


def _register_plugins(_: Any, pickled: bytes) -> None:
    for (registry, name), entry in pickle.loads(pickled).items() if pickled else ():
        image = importlib.import_module("PIL.Image")
        image.init()  # Now, or Pillow's own plugin for that format would later replace this one.
        getattr(image, registry)[name] = entry
        if registry == "OPEN" and name not in image.ID:
            image.ID.append(name)


_SETTINGS: dict[str, dict[str, _Setting]] = {
    "sys": {
        **_functions("get_int_max_str_digits", "getrecursionlimit"),
        "zone": _Setting(lambda _: (time.tzname, time.timezone), lambda *_: time.tzset()),
        "locale": _Setting(
            lambda _: _locale.setlocale(_locale.LC_ALL),
            lambda _, name: _locale.setlocale(_locale.LC_ALL, name),
        ),
        # Under "sys" to apply at once. During `PIL.Image`'s import, a plugin's might be circular.
        "Pillow's plugins": _Setting(_plugins, _register_plugins),
    },
    "tempfile": _attributes("tempdir"),
    # These are read from the environment at the import. A token must go to the Hub that is meant.
    "huggingface_hub.constants": _attributes(
        *("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"),
        *("HF_TOKEN_PATH", "HF_STORED_TOKENS_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"),
    ),
    "csv": _functions("field_size_limit"),
    "decimal": {
        name: _Setting(
            lambda m, name=name: getattr(m.getcontext(), name),  # type: ignore[misc]
            lambda m, value, name=name: setattr(m.getcontext(), name, value),  # type: ignore[misc]
        )
        for name in ("prec", "rounding")
    },
    "numpy": {
        "errors": _Setting(
            lambda m: {kind: how for kind, how in m.geterr().items() if how not in ("call", "log")},
            lambda m, errors: m.seterr(**errors),
        ),
    },
    "torch": {
        "dtype": _Setting(
            lambda m: str(m.get_default_dtype()).removeprefix("torch."),
            lambda m, name: m.set_default_dtype(getattr(m, name)),
        ),
        **_functions("get_deterministic_debug_mode", "get_float32_matmul_precision"),
        **_attributes(
            "utils.deterministic.fill_uninitialized_memory",
            "backends.quantized.engine",
            *(f"backends.mkldnn.{name}" for name in ("enabled", "deterministic")),
            *(f"backends.cudnn.{name}" for name in _CUDNN),
            *(f"backends.{each}.matmul.fp32_precision" for each in ("mkldnn", "cuda")),
        ),
    },
    "torchvision": _functions("get_image_backend"),
    "PIL.Image": {
        **_attributes("MAX_IMAGE_PIXELS"),
        "bombs": _Setting(
            _bomb_action,
            lambda m, how: warnings.simplefilter(how or "default", m.DecompressionBombWarning),
        ),
    },
    "PIL.ImageFile": _attributes("LOAD_TRUNCATED_IMAGES"),
    "PIL.BmpImagePlugin": _attributes("USE_RAW_ALPHA"),
    "PIL.GifImagePlugin": _attributes("LOADING_STRATEGY"),
    "PIL.PngImagePlugin": _attributes("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
    "PIL.TiffImagePlugin": _attributes("READ_LIBTIFF"),
}


def current(*modules: str) -> Values:
    """The settings of these modules, or of all. NumPy's and decimal's are the calling thread's."""
    values: Values = {}
    for module in [each for each in modules or _SETTINGS if each in sys.modules]:
        for name, setting in _SETTINGS[module].items():
            with suppress(Exception):  # This version lacks it, or is still being imported.
                values[module, name] = setting.get(sys.modules[module])
    return values


def portable(values: Values) -> Values:
    """For other machines, which have their own locale, processor, folders and credentials."""
    own = ("sys", "locale"), ("torch", "backends.quantized.engine")
    modules = "tempfile", "huggingface_hub.constants"
    return {key: value for key, value in values.items() if key not in own and key[0] not in modules}


def with_callers_settings(fn: Callable[P, T]) -> Callable[P, T]:
    """Wraps `fn` for another thread, since NumPy's and decimal's settings are per thread."""
    wanted = current("numpy", "decimal")

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if (known := getattr(_thread, "known", None)) is not wanted:
            known, _thread.known = known or {}, wanted
            for (module, name), value in wanted.items():
                if known.get((module, name)) != value:  # Keep the job's own changes to the rest.
                    _SETTINGS[module][name].set(sys.modules[module], value)
        return fn(*args, **kwargs)

    return call


_thread = threading.local()
_wanted: Values = {}  # In a worker: the parent's settings.
_defaults: Values = {}  # In a worker: the settings as they were just after each import.


def changes(values: Values) -> Values:
    """In a worker: the settings that the parent has changed. The job's own changes are kept."""
    _hook()
    known = _defaults | _wanted if _wanted else {}
    _wanted.update(values)
    return {key: value for key, value in values.items() if key not in known or known[key] != value}


def apply(values: Values) -> None:
    if not values:
        return
    for (module, name), own in current().items():  # In this order, as some torch setters overlap.
        if (wanted := values.get((module, name), own)) != own:
            _SETTINGS[module][name].set(sys.modules[module], wanted)


@cache
def _hook() -> ImportHook:
    def execute_and_apply(execute: Execute, module: ModuleType) -> None:
        execute(module)
        _defaults.update(made := current(module.__name__))
        apply({key: _wanted[key] for key in made.keys() & _wanted.keys()})

    _defaults.update(current())
    return ImportHook(_SETTINGS, execute_and_apply)
