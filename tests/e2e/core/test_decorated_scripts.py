"""Decorated functions in scripts: pickling them, type checking them, and deep recursion."""

import os
import pickle

from support.helpers import REPOSITORY, c_engine_only, recorded


def test_cloudpickle_sends_a_scripts_decorated_function_by_value(script, python):
    sender = script("""
        import cloudpickle, kprof

        @kprof.kernel(bytes=8)
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        open("sent", "wb").write(cloudpickle.dumps(factorial))
    """)
    assert python(sender).stderr == ""
    with open("sent", "rb") as file, recorded() as result:
        assert pickle.load(file)(3) == 6
    assert (result.calls, result.row("factorial")["bytes"]) == ({"factorial": 4}, 32)


def test_type_checkers_see_through_the_decorators(script, python):
    name = script("""
        import kprof

        @kprof.region
        def bare(x: int) -> str: return ""

        @kprof.kernel("k", kind="scan", bytes=8)
        def named(x: int, *, y: float = 0) -> bytes: return b""

        class Grid:
            @kprof.region("size")
            @classmethod
            def size(cls) -> int: return 0

        reveal_type(bare)
        reveal_type(named)
        reveal_type(Grid.size())
        reveal_type(kprof.register([""].append).__enter__())
        reveal_type(kprof.load("t").summary())
        kprof.kernel("k", kind="map")
        kprof.EventSet(push_region=lambda event: event.event_id)
    """)
    # The types under test depend only on kprof, attrs and the standard library. Analysing the
    # other libraries that kprof imports would take most of the time.
    skipped = ["IPython", "dask", "distributed", "llvmlite", "numba", "numpy", "pyarrow"]
    skipped += ["pytest", "rich", "textual"]
    settings = f"""
        [mypy]
        strict = True
        follow_imports = silent
        cache_dir = {os.devnull}

        [mypy-{",".join(f"{package}.*" for package in skipped)}]
        follow_imports = skip
        follow_imports_for_stubs = True
    """
    script(settings, "mypy.ini")
    done = python("-m", "mypy", name, env={"MYPYPATH": str(REPOSITORY)})
    output = done.stdout.replace("builtins.", "")
    assert '"def (x: int) -> str"' in output
    assert '"def (x: int, *, y: float =) -> bytes"' in output
    assert 'script.py:16: note: Revealed type is "int"' in output
    assert 'script.py:17: note: Revealed type is "def (' in output
    assert '"kprof.trace.Summary"' in output
    assert [line.split(":")[1] for line in output.splitlines() if ": error" in line] == ["19", "20"]


@c_engine_only
def test_recursion_too_deep_for_the_c_stack_raises_an_error_and_does_not_crash(script, python):
    name = script("""
        import sys, kprof
        sys.setrecursionlimit(10**7)

        @kprof.region
        def forever(): forever()

        try:
            forever()
        except RecursionError:
            print("caught")
    """)
    assert python(name).stdout == "caught\n"
