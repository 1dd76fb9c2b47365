"""The script's process-wide settings, in a pipeline's worker processes."""

import decimal

import numpy as np
import pytest
from helpers import run_script

import asyncpipe as ap


@pytest.mark.parametrize("executor", ["inline", "thread"])
def test_numpys_and_decimals_settings_hold_in_this_process_too(executor):
    def look(_):
        return np.geterr()["divide"], str(decimal.Decimal(1) / 3)

    with ap.source([0]).map(look, executor=executor).loader() as loader:
        for how, digits in ("raise", 2), ("ignore", 3):
            with np.errstate(divide=how), decimal.localcontext(prec=digits):
                assert list(loader) == [(how, "0." + "3" * digits)]


@pytest.mark.slow
def test_a_pool_that_may_be_on_another_host_keeps_its_locale(tmp_path):
    source = """
        import _locale, concurrent.futures as futures, multiprocessing

        class Elsewhere(futures.Executor):
            def submit(self, *call):
                return pool.submit(*call)

        with futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(int).result()
            _locale.setlocale = lambda *_: "only_HERE.UTF-8"
            print(*ap.source([-1]).map(abs, executor=Elsewhere()))
    """
    assert run_script(tmp_path, source) == "1\n"


@pytest.mark.slow
def test_a_settings_module_may_come_from_a_zip_file(tmp_path):
    source = """
        import csv, sys, zipfile

        def look(_):
            import csv, neighbour
            return csv.field_size_limit(), neighbour.X

        with zipfile.ZipFile("library.zip", "w") as library:
            library.write(csv.__file__, "csv.py")
            library.writestr("neighbour.py", "X = 1")
        sys.path.insert(0, "library.zip")
        csv.field_size_limit(7)
        print(*ap.source([0]).map(look, executor="process", concurrency=1))
    """
    assert run_script(tmp_path, source) == "(7, 1)\n"


def test_settings_follow_the_script_from_epoch_to_epoch(tmp_path):
    source = """
        import csv, decimal, os, sys, time
        import numpy as np

        def look(_):
            import csv, decimal
            limits = csv.field_size_limit(), decimal.getcontext().prec, sys.get_int_max_str_digits()
            return limits, np.geterr()["divide"], time.localtime(0).tm_hour

        with ap.source([0]).map(look, executor="process", concurrency=1).loader() as loader:
            for n, how in (5, "raise"), (6, "ignore"):
                csv.field_size_limit(n)
                decimal.getcontext().prec = n
                sys.set_int_max_str_digits(1000 * n)
                os.environ["TZ"] = f"ABC-{n}"
                time.tzset()
                np.seterr(divide=how)
                print(list(loader) == [((n, n, 1000 * n), how, n)])
    """
    assert run_script(tmp_path, source) == "True\nTrue\n"


def test_what_a_worker_sets_for_itself_stays_until_the_script_changes_it(tmp_path):
    source = """
        def set_up():
            import csv
            csv.field_size_limit(1)
            return csv

        module = ap.per_worker(set_up)
        look = lambda _: module().field_size_limit()
        with ap.source([0]).map(look, executor="process", concurrency=1).loader() as loader:
            print(*loader)
            import csv
            print(*loader)
            csv.field_size_limit(2)
            print(*loader)
    """
    assert run_script(tmp_path, source) == "1\n1\n2\n"


def test_pillows_plugins_and_limits(tmp_path):
    source = """
        import io, warnings
        from PIL import Image, ImageFile

        class Dot(ImageFile.ImageFile):
            format = "DOT"

            def _open(self):
                self._size, self._mode = (self.fp.read()[3], 1), "L"

        def width(data):
            try:
                return Image.open(io.BytesIO(data)).width
            except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
                return type(error).__name__

        Image.register_open("DOT", Dot, lambda start: start.startswith(b"DOT"))
        Image.MAX_IMAGE_PIXELS = 50
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        files = [b"DOT" + bytes([n]) for n in (50, 51, 101)]
        print(*ap.source(files).map(width, executor="process", concurrency=1))
    """
    assert run_script(tmp_path, source) == "50 DecompressionBombWarning DecompressionBombError\n"


@pytest.mark.slow
def test_torchs_settings_reach_only_workers_that_import_it(tmp_path):
    (tmp_path / "work.py").write_text("import torch\ntorch.set_default_dtype(torch.float16)\nX = 1")
    source = """
        import sys, torch, work

        def late(_):
            had_it = "torch" in sys.modules
            import torch
            on = torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()
            return had_it, torch.tensor(0.1).dtype, *on

        def run(fn):
            return ap.source([0]).map(fn, executor="process", concurrency=1).loader()

        torch.set_default_dtype(torch.float64)
        torch.set_deterministic_debug_mode("error")
        torch.set_float32_matmul_precision("medium")
        print(*run(late))
        with run(lambda _: torch.tensor(0.1 * work.X).dtype) as loader:
            for dtype in (torch.float32, torch.float64):
                torch.set_default_dtype(dtype)
                print(*loader)
    """
    lines = run_script(tmp_path, source).splitlines()
    assert lines == ["(False, torch.float64, True, 'medium')", "torch.float32", "torch.float64"]
