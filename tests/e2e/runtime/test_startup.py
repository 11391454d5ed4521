"""Recordings that `import kprof` starts from environment variables."""

import os

import pytest

from support.helpers import Result


def test_kprof_output_records_from_import_and_says_when_it_adds_to_a_trace(script, python):
    name = script("import kprof; kprof.fence('f')")
    first, second = (python(name, env={"KPROF_OUTPUT": "t"}) for _ in range(2))
    result = Result("t")
    assert (first.stderr, result.calls, result["complete"]) == ("", {"f": 2}, True)
    assert "holds an earlier run" in second.stderr


@pytest.mark.parametrize(
    "env", [{"KPROF_OUTPUT": "script.py"}, {"KPROF_OUTPUT": "t", "KPROF_MAX_SIZE": "big"}]
)
def test_a_bad_setting_lets_the_program_run_unrecorded(env, script, python):
    done = python(script("import kprof; kprof.fence('f'); print('ran')"), env=env)
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert done.stderr.startswith("kprof: not recording: ")


def test_kprof_does_not_write_to_descriptors_that_the_program_closed_and_reused(script, python):
    name = script("""
        import os, kprof
        kprof.fence("f")
        os.closerange(3, 100)
        files = [open(f"mine{n}", "w") for n in range(5)]
        for _ in range(5000):
            kprof.fence("f")
        for file in files:
            file.write("intact")
            file.close()
    """)
    done = python(name, env={"KPROF_OUTPUT": "t"})
    assert (done.returncode, done.stderr, Result("t").calls) == (0, "", {"f": 5001})
    assert {os.path.getsize(f"mine{n}") for n in range(5)} == {len("intact")}


def test_importing_kprof_loads_no_source_until_there_is_a_recording(python):
    code = """if True:
        import sys, kprof
        print("kprof.runtime.sources" in sys.modules)
        with kprof.record(memory=True):
            heavy = {"numpy", "numba", "distributed", "pyinstrument", "argparse"}
            print(sorted({*heavy, "kprof.integrations.cuda"} & set(sys.modules)))
    """
    assert python("-c", code).stdout == "False\n[]\n"


def test_sources_are_flushed_at_exit_after_the_programs_own_exit_handlers(script, python):
    name = script("""
        import atexit, kprof

        pending = []
        atexit.register(pending.append, "late")

        from kprof.integrations.base import BaseSource
        from kprof.runtime import sources

        class Buffered(BaseSource):
            def wanted(self, options):
                return False

            def flush(self):
                while pending:
                    kprof.fence(pending.pop())

        sources.SOURCES.append(Buffered())
        kprof.record("t", auto=False).__enter__()
    """)
    assert python(name).stderr == ""
    result = Result("t")
    assert (result.calls, result["complete"]) == ({"late": 1}, True)
