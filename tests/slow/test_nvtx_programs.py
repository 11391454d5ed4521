"""Receiving NVTX from a C program that is built with NVIDIA's headers."""

import subprocess
import sys

import pytest

from support.helpers import SUPPORT, Result, c_engine_only

pytestmark = [pytest.mark.slow, c_engine_only]

EVERY_FORM = {
    "chars": 1,
    "wide é求😀": 1,
    "attributes": 1,
    "start": 3,
    "lib:registered": 1,
    "lib:求": 1,
    "lib:start": 1,
}


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvtx")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "-t", folder, "nvidia-nvtx"]
    subprocess.run(install, check=True)
    return next(folder.glob("nvidia/*/include"))


@pytest.fixture(scope="module")
def app(headers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    options = ["-I", headers, "-pthread", "-ldl", "-o", folder / "app"]
    subprocess.run(["cc", SUPPORT / "nvtx_app.c", *options], check=True)
    return folder / "app"


def marks(result):
    return {mark["name"]: mark["count"] for mark in result["marks"]}


def test_every_form_is_recorded_and_the_program_sees_no_difference(app, run_main):
    done = run_main("run", "-o", "t", "--", app)
    assert done.returncode == 0
    assert done.stdout == subprocess.run([app], capture_output=True, text=True).stdout
    assert "errno is kept" in done.stdout
    result = Result("t")
    assert result.calls == EVERY_FORM
    assert result.shape["chars"] == {"wide é求😀": {"attributes": {}}}
    assert result.row("start")["kind"] == "section"
    names = ["mark chars", "mark wide", "mark attributes", "lib:registered"]
    assert marks(result) == dict.fromkeys(names, 1)
    assert result.codes == []


def test_threads_and_a_forked_child(app, run_main):
    assert run_main("run", "-o", "t", "--", app, "threads").returncode == 0
    result = Result("t")
    assert result.calls == {"main": 1, "work": 4000, "item": 4000, "handed over": 4, "child": 1}
    assert result.shape["main"] == {}
    assert result.codes == []


def test_bad_names_ids_and_depths_harm_nothing(app, run_main):
    done = run_main("run", "-o", "t", "--", app, "bad")
    assert done.returncode == 0
    assert "\033[2J" not in done.stderr
    result = Result("t")
    assert result.calls == {"(unnamed)": 5, "ended twice": 1, "deep": 16384, "afterwards": 1}
    assert sum(marks(result).values()) == 3
    assert "unbalanced" not in result.codes


def test_a_c_program_that_python_starts_joins_the_trace_with_its_patterns(app, script, run_main):
    program = script(f"import subprocess; subprocess.run([{str(app)!r}], check=True)")
    assert run_main("run", "-o", "t", "--exclude", "lib:*", program).returncode == 0
    assert Result("t").calls == {k: v for k, v in EVERY_FORM.items() if not k.startswith("lib:")}


def test_a_preloaded_tool_keeps_the_ranges(run_main):
    rename = "-DInitializeInjectionNvtx2=InitializeInjectionNvtx2Preinject"
    source = SUPPORT / "nvtx_injection.c"
    subprocess.run(["cc", "-shared", "-fPIC", rename, "-o", "tool.so", source], check=True)
    program = ["env", "LD_PRELOAD=./tool.so", sys.executable, "-c"]
    source = "import nvtx; nvtx.annotate('decorated')(lambda: nvtx.mark('m', domain='d'))()"
    done = run_main("run", "-o", "t", "--", *program, source)
    assert "NVTX d mark m" in done.stderr
    assert (marks(Result("t")), Result("t").calls) == ({}, {})


def test_a_kokkos_tool_that_forwards_to_nvtx_is_not_recorded_again(headers, script, run_main):
    tool = """
        #include <nvtx3/nvToolsExt.h>
        #include <stdio.h>
        void kokkosp_push_profile_region(const char *name) { nvtxRangePushA(name); puts(name); }
        void kokkosp_pop_profile_region(void) { nvtxRangePop(); }
    """
    options = ["-shared", "-fPIC", "-I", headers, "-ldl", "-o", "tool.so"]
    subprocess.run(["cc", script(tool, "tool.c"), *options], check=True)
    program = """
        import ctypes
        from kprof.core import kokkos
        library = ctypes.CDLL(kokkos.library())
        library.kokkosp_init_library(0, ctypes.c_uint64(0), 0, None)
        library.kokkosp_push_profile_region(b"solve")
        library.kokkosp_pop_profile_region()
    """
    done = run_main("run", "-o", "t", script(program), env={"KOKKOS_TOOLS_LIBS": "./tool.so"})
    assert done.stdout == "solve\n"
    result = Result("t")
    assert (result.calls, result.codes) == ({"solve": 1}, [])
