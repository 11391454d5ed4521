"""The task that `--scheduler` sends must report, not raise, on a worker with another kprof.

A fresh Python with stand-in packages plays the worker. slow/test_scale_out.py uses a real cluster.
"""

import ast

import pytest

import kprof
from kprof.analysis.parallel import dask
from kprof.analysis.parallel.shards import build

FAKE_DISTRIBUTED = """
    import types
    def get_worker():
        return types.SimpleNamespace(address="tcp://w")
"""
EVALUATE = "import sys; print(eval(sys.argv[1], {'wanted': sys.argv[2]}))"
# The task that commit bb8f7b4 sends.
OLD_TASK_EXPRESSION = """(lambda find, load: (
    ("no kprof", "") if not find("kprof")
    else ("version", load("kprof").__version__) if not find("kprof.analysis.lots")
    else ("version", other) if (other := load("kprof.analysis.lots").build()) != wanted
    else load("kprof.analysis.cluster").serve(lot)
) + (load("distributed").get_worker().address,))(
    __import__("importlib.util").util.find_spec, __import__("importlib").import_module
)"""


@pytest.fixture
def worker_answer(script, python):
    """Evaluate a task in a Python whose imports look in the working directory first."""
    script(FAKE_DISTRIBUTED, "distributed.py")

    def evaluate(expression, *python_flags):
        done = python(*python_flags, "-c", EVALUATE, expression, build())
        assert done.stderr == ""
        return ast.literal_eval(done.stdout)

    return evaluate


@pytest.mark.parametrize(
    "modules",
    [[], ["analysis/__init__.py", "analysis/lots.py", "analysis/cluster.py"]],
    ids=["no analysis package", "the layout of bb8f7b4"],
)
def test_a_worker_without_the_parallel_package_reports_its_version(modules, script, worker_answer):
    script("__version__ = '0.0.1'", "kprof/__init__.py")
    for module in modules:
        script("", f"kprof/{module}")
    answer = worker_answer(dask._TASK_EXPRESSION, "-S")  # -S hides the installed kprof
    with pytest.raises(kprof.TraceError, match=r"worker tcp://w has kprof 0\.0\.1, but this"):
        dask._result_of([], *answer)


def test_this_version_reports_itself_to_an_older_client(worker_answer):
    assert worker_answer(OLD_TASK_EXPRESSION) == ("version", kprof.__version__, "tcp://w")
