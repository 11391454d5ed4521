"""Subinterpreters, in which the C engine cannot be loaded."""

import sys

import pytest

from kprof.core.backend import engine
from support.helpers import Result

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")

POOL_PROGRAM = """
    import os, sys, time
    from concurrent.futures import InterpreterPoolExecutor

    import kprof

    @kprof.region("task")
    def task(number):
        end = time.thread_time() + 0.2
        while time.thread_time() < end:
            pass
        return number * 2, sys._is_gil_enabled()

    def environment():
        return os.popen("env").read()

    if __name__ == "__main__":
        before = environment()
        with kprof.region("pool"), InterpreterPoolExecutor(2) as pool:
            results = list(pool.map(task, range(3)))
        assert results == [(number * 2, sys._is_gil_enabled()) for number in range(3)]
        assert environment() == before
"""


def test_a_pool_is_unharmed_and_the_report_says_what_it_lacks(script, run_main):
    done = run_main("run", "-o", "t", "--tool", "region-timer", script(POOL_PROGRAM))
    assert done.returncode == 0, done.stderr
    assert "compiler" not in done.stderr and "not recording" not in done.stderr
    assert done.stderr.count("RegionTimer") == 1
    result = Result("t")
    assert result.calls == {"pool": 1} and result["complete"]
    assert "subinterpreters" in result.codes and "subinterpreters" in done.stderr
    if engine.NAME == "c":
        assert "task" in {line["function"] for line in result["lines"]}


def test_one_that_is_older_than_the_recording_is_reported_and_can_record_itself(script, python):
    source = '''
        from concurrent import interpreters
        import kprof

        with kprof.record("none"):
            pass
        interpreter = interpreters.create()
        with kprof.record("outer"):
            interpreter.exec("""if True:
                import kprof
                with kprof.record("inner"), kprof.region("inside"):
                    pass
            """)
        interpreter.close()
    '''
    done = python(script(source))
    assert (done.returncode, done.stderr) == (0, "")
    assert (Result("none").codes, Result("outer").codes) == ([], ["subinterpreters"])
    assert (Result("inner").calls, Result("inner").codes) == ({"inside": 1}, [])
