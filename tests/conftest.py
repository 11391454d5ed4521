import gc
import os
import signal
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import kprof
import kprof.cli
from kprof.core.backend import engine
from support.browser import Browser, find_chromium

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("KPROF_TEST_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Build machines set these, and users do not.
_PYTHON_SETTINGS = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")


def pytest_addoption(parser):
    parser.addoption(
        "--stub-gpu",
        action="store_true",
        help="run the `gpu` tests on the stub driver, which runs their kernels on the CPU",
    )


def pytest_sessionstart():
    # Idle threads of these pools spin, for about 0.1 s in each process that imports NumPy.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    gc.set_threshold(50_000)  # numba and pytest make many objects, and few of them are garbage
    # A shell's background jobs and `nohup` ignore these, and so would the programs under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    # Without this, a failed build would quietly test the Python engine twice.
    wanted = os.environ.get("KPROF_ENGINE")
    if wanted and wanted != engine.NAME:
        pytest.exit(f"KPROF_ENGINE={wanted}, but the {engine.NAME} engine is in use", 1)


def pytest_collection_finish():
    gc.freeze()  # later collections then skip everything that has been imported


def pytest_report_header():
    return f"kprof engine: {engine.NAME}"


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("COLUMNS", "NO_COLOR", "RANK", "SLURM_PROCID", *_PYTHON_SETTINGS):
        monkeypatch.delenv(name, raising=False)
    yield
    kprof.resume()
    kprof.set_callbacks(kprof.EventSet())
    for _ in range(1000):  # a region that a test left open would absorb a later test's stray pop
        kprof.pop_region()
    gc.collect(1)  # or a later test's listener would see this test's views being freed


class Clock:
    """kprof's clock, stopped until a test advances it."""

    def __init__(self):
        self.ns = 10**9
        engine.set_time(self.ns)

    def advance(self, ms=0, ns=0):
        self.ns += ms * 10**6 + ns
        engine.set_time(self.ns)


@pytest.fixture
def clock():
    yield Clock()
    engine.set_time(None)


@pytest.fixture
def received():
    """The events that a listener gets during the test."""
    events = []
    with kprof.register(events.append):
        yield events


@pytest.fixture
def script(tmp_path):
    def write(source, name="script.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return name

    return write


@pytest.fixture
def python():
    def run(*args, env=None, **options):
        return subprocess.run(
            [sys.executable, *map(str, args)],
            **{"capture_output": True, "text": True, "timeout": 300, **options},
            env=os.environ | (env or {}),
        )

    return run


@pytest.fixture
def cli(python):
    """Run the `kprof` command in a new process."""
    return lambda *args, **options: python("-m", "kprof", *args, **options)


@pytest.fixture
def run_main(capfd):
    """Like `cli`, but in this process, which is much faster.

    Not for a program that dies by a signal, since the launcher then kills its own process.
    """

    def run(*args, env=None):
        capfd.readouterr()
        with mock.patch.dict(os.environ, env or {}):
            try:
                status = kprof.cli.main(list(map(str, args)))
            except SystemExit as stop:  # as after --help
                status = stop.code
        return subprocess.CompletedProcess(args, status, *capfd.readouterr())

    return run


@pytest.fixture
def stub():
    """A stub CUDA driver in this process, whose clock is kprof's. Mark the test `cuda`."""
    from support import cuda_stub

    if not cuda_stub.can_install():
        pytest.skip("this process has the simulator or a real driver already")
    with cuda_stub.in_use() as driver:
        yield driver


@pytest.fixture
def real_gpu(request):
    """numba.cuda, on a real device, or with --stub-gpu on the stub. Mark the test `gpu`."""
    from numba import config, cuda

    from support import cuda_stub

    if request.config.getoption("--stub-gpu") and cuda_stub.can_install():
        with cuda_stub.in_use(drive_clock=False) as driver:
            driver.run_kernels()
            yield cuda
    elif config.ENABLE_CUDASIM or cuda_stub.is_installed() or not cuda.is_available():
        pytest.skip("there is no GPU")
    else:
        yield cuda


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("KPROF_FAIL_ON_SKIP"):
        report.outcome, report.longrepr = "failed", f"must not be skipped: {report.longrepr}"
    if report.passed and os.environ.get("KPROF_FAIL_ON_GIL") and sys._is_gil_enabled():
        report.outcome, report.longrepr = "failed", "the GIL is on"
    return report


@pytest.fixture(scope="module")
def chromium():
    if not find_chromium():
        pytest.skip("no Chromium is on PATH, and KPROF_CHROMIUM names none")
    with Browser() as browser:
        yield browser
