"""A program whose functions come from the cache that an ordinary run left."""

from support.helpers import Result, c_engine_only
from support.numba_helpers import NO_SPINNING, QUICK

LIBRARY = """
    import numba

    @numba.njit
    def callee(n):
        return n if n < 2 else callee(n - 1) + callee(n - 2)  # LLVM cannot inline it

    @numba.njit(cache=True)
    def caller(n):
        total = float(callee(n))
        for _ in range(n**4):
            total = total * 0.999 + 0.5
        return total
"""
PROGRAM = """
    import sys, time, library

    library.caller(1)
    start = time.thread_time()
    while sys.argv[1:] and time.thread_time() < start + 0.3:  # long enough for samples in both
        library.caller(25)
"""


@c_engine_only
def test_start_up_has_a_row_of_its_own_and_functions_have_locations(script, python, cli, tmp_path):
    script(LIBRARY, "library.py")
    name = script(PROGRAM)
    assert python(name, env=NO_SPINNING).returncode == 0
    report = cli("run", "-o", "t", name, "busy", env=NO_SPINNING).stderr
    result = Result("t")

    start_up, load = (result.row(name, "compile") for name in ("numba start-up", "library.caller"))
    assert (start_up["calls"], load["calls"], load["cached"]) == (0, 1, 1)
    assert result.row("library.caller")["compile_ns"] == load["total_ns"] == load["self_ns"]
    assert "numba start-up" in {node["name"] for node in result["tree"]}
    assert "compile-heavy" not in result.codes
    assert "numba start-up" in report

    compiled = {each["name"]: each for each in result["functions"] if each["compiled"]}
    library = str(tmp_path / "library.py")
    assert {name: (f["file"], f["line"], f["has_lines"]) for name, f in compiled.items()} == {
        "callee": (library, 3, False),
        "caller": (library, 7, False),
    }


def test_start_up_is_not_charged_to_an_annotated_function_either(script, cli):
    name = script("""
        import numba, kprof
        kprof.kernel("mine")(numba.njit(lambda: 1))()
    """)
    cli("run", "--no-lines", "-o", "t", name, env=QUICK)
    result = Result("t")
    assert result.row("numba start-up", "compile")["total_ns"] > 0
    assert result.row("mine")["compile_ns"] == result.row("<lambda>", "compile")["total_ns"]
