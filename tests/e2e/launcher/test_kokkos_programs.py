"""Whole programs that load kprof as their Kokkos tool.

A C++ program is simulated by `python -S`, which does not import kprof, and calls the tool's library
through `support/fake_kokkos.py`. slow/test_real_kokkos.py uses real Kokkos.
"""

import os
import shlex
import subprocess
import textwrap
from pathlib import Path

import pytest

import kprof
from kprof import events as ev
from kprof.core import kokkos
from kprof.core.options import parse_size
from kprof.tracefile.directory import host
from kprof.tracefile.header import read_header
from support.helpers import Result, c_engine_only, only_file
from support.kokkos_helpers import IMPORT_FAKE_KOKKOS, build_counter, counts_in, native_command
from support.strict_tool import compile_library


@pytest.fixture
def run_native(python):
    """Run a `native_command` as a job script would: with two variables, and no `kprof run`."""

    def run(source, *args, **variables):
        variables = {kokkos.TOOLS_VARIABLE: kokkos.library(), "KPROF_OUTPUT": "t", **variables}
        return python(*native_command(source)[1:], *args, env=variables)

    return run


@pytest.fixture(scope="module")
def counters(tmp_path_factory):
    """Two builds of the counting tool: one accepts Kokkos's global fences, and one declines."""
    folder = tmp_path_factory.mktemp("tools")
    return {"fencing": build_counter(folder), "declining": build_counter(folder, "-DDECLINE")}


@c_engine_only
def test_kprof_run_reports_on_a_program_and_replays_it_to_tools(run_main):
    program = native_command("""
        app.kernel("axpy")
        print(app.fencing, "/disk/" in open("/proc/self/maps").read())
        sys.exit(3)
    """)
    done = run_main("run", "-o", "t", "--local-dir", "disk", "--tool", "logger", "--", *program)
    assert (done.returncode, done.stdout) == (3, "False True\n")
    assert 'BeginParallelForEvent: {name = "axpy"' in done.stderr
    assert "Where the time went" in done.stderr
    result = Result("t")
    assert (result.calls, result["complete"], result.codes) == ({"axpy": 1}, True, [])
    assert result["overhead_ns"] > 0
    assert result["meta"]["metadata"] == {"Kokkos Version": "9.8.7"}
    assert result["meta"]["versions"] == {"kprof": kprof.__version__, "kokkos": "9.8.7"}
    assert next(result.trace.events()) == ev.DeclareMetadataEvent("Kokkos Version", "9.8.7")
    listed = run_main("events", "t", "--type", "declare_metadata").stdout
    assert listed.endswith('DeclareMetadataEvent: {key = "Kokkos Version", value = "9.8.7"}\n')


@c_engine_only
def test_a_job_script_needs_two_variables_and_the_header_is_like_pythons(run_native):
    words = ['"a" \\ \n é 求 😀', os.fsdecode(b"\xff\xe2\x82 \xc0\x80"), ""]
    done = run_native("os.chdir('/'); app.kernel('a')", *words, KPROF_OUTPUT="new/t/")
    assert (done.returncode, done.stderr) == (0, "")
    assert (Result("new/t").calls, Result("new/t")["complete"]) == ({"a": 1}, True)
    assert os.stat("new/t").st_mode & 0o777 == 0o700
    meta = read_header(only_file("new/t")).meta
    assert meta["command"][-3:] == words
    assert (meta["host"], meta["clock_domain"]) == (host.host_name(), host.clock_domain())
    assert "holds an earlier run" in run_native("app.kernel('a')", KPROF_OUTPUT="new/t").stderr
    assert Result("new/t").calls == {"a": 2}


@c_engine_only
@pytest.mark.parametrize(
    "variables",
    [
        "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=1",
        "PMI_RANK=2 PMI_SIZE=x",
        "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=9 SLURM_STEP_ID=0",
        "SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_ID=9",
        "PMIX_RANK=5 SLURM_STEP_NUM_TASKS=6",
        "RANK=1 WORLD_SIZE=2 PMI_RANK=0 TORCHELASTIC_RUN_ID=a",
        "RANK=-1",
    ],
)
def test_ranks_are_found_as_python_finds_them(run_native, monkeypatch, variables):
    for word in variables.split():
        monkeypatch.setenv(*word.split("="))
    run_native("")
    meta = read_header(only_file("t")).meta
    assert (meta["rank"], meta["ranks"]) == host.rank_and_size()


@c_engine_only
@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"KPROF_OUTPUT": ""}, "set KPROF_OUTPUT"),
        ({"KPROF_OUTPUT": "."}, "has other files"),
        ({"KPROF_OUTPUT": "thesis.tex"}, "cannot create thesis.tex"),
        ({"KPROF_MAX_SIZE": "lots"}, "written like 500M"),
        ({"KPROF_MAX_SIZE": "16kB"}, "16K or more"),
    ],
)
def test_a_bad_setting_is_named_and_the_program_still_runs(run_native, script, variables, words):
    script("precious", "thesis.tex")
    done = run_native("app.kernel('a'); print('done')", **variables)
    assert (done.returncode, done.stdout, os.listdir()) == (0, "done\n", ["thesis.tex"])
    assert done.stderr.startswith("kprof: not recording: ")
    assert words in done.stderr


@c_engine_only
@pytest.mark.parametrize("size", ["32K", " 0.05 mib", "41kB", "30000B"])
def test_events_beyond_the_size_limit_are_counted_as_dropped(run_native, size):
    run_native("for _ in range(2000): app.kernel('a')", KPROF_MAX_SIZE=size)
    result = Result("t")
    assert os.path.getsize(only_file("t")) == parse_size(size) // 4096 * 4096
    with pytest.warns(RuntimeWarning, match="size limit"):
        assert len(list(result.trace.events())) + result["dropped_events"] == 4001


@c_engine_only
@pytest.mark.parametrize("setting", ["KPROF_MAX_SIZE=128K", "KPROF_TOTALS_ONLY=1"])
def test_a_job_script_can_fold_and_be_killed(run_native, setting):
    program = """
        app.begin("running")
        for _ in range(9000):
            app.kernel("a")
        os.kill(os.getpid(), 9)
    """
    run_native(program, **dict([setting.split("=")]))
    result = Result("t")
    assert (result.row("a")["calls"], result.row("running")["unfinished"]) == (9000, 1)
    assert (result["dropped_events"], result["folded_spans"] > 5000) == (0, True)
    assert result["folding"]["totals_only"] == ("TOTALS" in setting)
    assert result["meta"]["metadata"] == {"Kokkos Version": "9.8.7"}


@c_engine_only
@pytest.mark.parametrize("lines", [False, True])
def test_a_child_program_keeps_only_totals_for_the_recording_that_asks(lines):
    with kprof.record("whole", lines=lines), kprof.record("totals", totals_only=True):
        subprocess.run(native_command("app.kernel('a')"), check=True)
    for folder in ("whole", "totals"):
        assert Result(folder).calls == {"a": 1}
        modes = [read_header(str(entry)).is_totals_only for entry in Path(folder).glob("*.kpt")]
        assert modes == [folder == "totals"] * 2


@c_engine_only
def test_a_kill_loses_nothing(run_native):
    run_native("app.kernel('done'); app.begin('running'); os.kill(os.getpid(), 9)")
    result = Result("t")
    assert (result.row("done")["calls"], result.row("running")["unfinished"]) == (1, 1)
    assert (result["complete"], result.codes[0]) == (False, "killed")


@c_engine_only
def test_a_forked_child_gets_its_own_file_and_finalize_ends_the_recording(run_native):
    run_native("""
        app.call("push_profile_region", "forgotten")
        with app.span("across"):
            child = os.fork()
        app.kernel("parent" if child else "child")
        if child:
            os.wait()
            app.call("finalize_library")
        os._exit(0)
    """)
    result = Result("t")
    assert result.shape == {"forgotten": {"across": {}, "parent": {}}, "child": {}}
    assert (result["processes"], result["complete"], result.calls["across"]) == (2, True, 1)
    assert "Add Kokkos::Profiling::popRegion()" in result["findings"][0]["message"]


@c_engine_only
def test_a_program_that_starts_paused_resumes_by_a_mark_and_keeps_its_metadata(run_native):
    source = "app.kernel('warm-up'); app.call('profile_event', 'kprof.resume'); app.kernel('timed')"
    run_native(source, KPROF_START_PAUSED="1")
    result = Result("t")
    assert (result.calls, result["marks"]) == ({"timed": 1}, [])
    assert result["paused_ns"] > 0
    assert result["meta"]["metadata"] == {"Kokkos Version": "9.8.7"}


@c_engine_only
@pytest.mark.parametrize("fence", [False, True])
def test_unfenced_times_on_a_device_are_marked_as_launch_times(run_native, fence):
    source = """
        print(app.fencing)
        app.kernel("host")
        for _ in range(1000):
            app.kernel("gpu", dev_id=HIP)
    """
    assert run_native(source, KPROF_FENCE=str(int(fence))).stdout == f"{fence}\n"
    result = Result("t")
    assert [result.row(name)["launch_only"] for name in ("host", "gpu")] == [False, not fence]
    assert ("launch-only" in result.advice) is not fence
    assert ("launch time only" in str(result.trace.summary())) is not fence
    assert fence or "tiny-kernels" not in result.advice


@c_engine_only
@pytest.mark.parametrize("tool", ["fencing", "declining"])
def test_the_users_tool_keeps_its_ids_settings_and_arguments(run_native, counters, tool):
    source = """
        print(app.fencing, flush=True)
        app.call("provide_tool_programming_interface", 1, Actions((c.c_void_p * 32)(77)))
        app.call("parse_args", 1, (c.c_char_p * 1)(b"--theirs"))
        with app.span("outer"):
            app.kernel("inner", "parallel_reduce")  # its end calls the tool's own end_parallel_for
            app.kernel("last", "fence")
        for name in "ab":
            section = app.section(name)
            for step in ("start", "stop", "destroy"):
                app.call(f"{step}_profile_section", section)
        app.allocate("Cuda", "x", 4096, 80)
        app.call("finalize_library")
    """
    chain = f"{kokkos.library()};{kokkos.library()};{counters[tool]}"
    done = run_native(source, **{kokkos.TOOLS_VARIABLE: chain})
    assert (done.returncode, done.stdout.split()[0]) == (0, str(tool == "fencing"))
    spans = {"for outer": 1, "reduce inner": 1, "fence last": 1, "section a": 1, "section b": 1}
    assert {" ".join(key): count for key, count in counts_in(done.stdout).items()} == spans | {
        "total position": 2,
        "total fence-address": 77,
        "argument --theirs": 1,
        "metadata Kokkos Version": 1,
        "allocations Cuda": 1,
        "allocated Cuda": 80,
    }
    result = Result("t")
    assert {f"{row['kind']} {row['name']}": row["calls"] for row in result["rows"]} == spans
    assert (result.shape, result.codes) == ({"outer": {"inner": {}, "last": {}}}, [])


@c_engine_only
def test_a_missing_next_tool_is_named(run_native):
    done = run_native("app.kernel('a')", **{kokkos.TOOLS_VARIABLE: f"{kokkos.library()};./gone.so"})
    assert "gone.so" in done.stderr
    assert Result("t").calls == {"a": 1}


@c_engine_only
def test_a_child_joins_every_recording_of_its_python_parent():
    with kprof.record("a b:é") as outer:
        with kprof.record() as inner:
            subprocess.run(native_command("app.kernel('both')"), check=True)
        kprof.pause()
        subprocess.run(native_command("app.kernel('paused')"), check=True)
    for result in (Result(outer), Result(inner)):
        assert (result.calls, result["complete"]) == ({"both": 1}, True)
    assert [process["worker"] for process in Result(inner)["meta"]["processes"]] == [False, True]


@c_engine_only
def test_ranks_that_python_starts_are_main_processes_and_use_its_staging_folder(tmp_path):
    source = "app.kernel('a'); print([l for l in open('/proc/self/maps') if '.kpt' in l][0])"
    with kprof.record("t", local_dir=tmp_path / "disk"):
        rank = os.environ | {"PMI_RANK": "1", "PMI_SIZE": "2"}
        assert f"{tmp_path}/disk/" in subprocess.check_output(
            native_command(source), env=rank, text=True
        )
    process = Result("t")["meta"]["processes"][-1]
    assert (process["rank"], process["worker"], Result("t").calls) == (1, False, {"a": 1})


@c_engine_only
def test_a_later_recording_gets_kernels_and_metadata_too(python):
    source = """
        import kprof
        with kprof.register(print):
            app = Kokkos().initialize()
        with kprof.record("t"):
            app.kernel("a")
    """
    done = python("-c", IMPORT_FAKE_KOKKOS + textwrap.dedent(source))
    assert (done.stdout.partition(":")[0], done.stderr) == ("DeclareMetadataEvent", "")
    assert (Result("t").calls, Result("t")["meta"]["versions"]["kokkos"]) == ({"a": 1}, "9.8.7")


@c_engine_only
def test_nothing_is_counted_twice_if_kprof_is_imported_after_kokkos_starts(python):
    source = "app = Kokkos().initialize(); app.kernel('before'); import kprof; app.kernel('after')"
    python(
        "-c",
        IMPORT_FAKE_KOKKOS + source,
        env={kokkos.TOOLS_VARIABLE: kokkos.library(), "KPROF_OUTPUT": "t"},
    )
    assert (Result("t").calls, Result("t")["complete"]) == ({"before": 1, "after": 1}, True)


@c_engine_only
def test_kprof_is_not_added_where_kokkos_would_abort_on_it(script, run_main):
    source = """
        import os
        os.environ["KOKKOS_PROFILE_LIBRARY"] = "theirs.so"
        print(os.environ.get("KOKKOS_TOOLS_LIBS"))
    """
    done = run_main("run", script(source))
    assert done.stdout == "None\n" and "not adding kprof" in done.stderr


@c_engine_only
def test_tuning_calls_reach_the_next_tool_unchanged(run_native, script):
    source = r"""
        #include <stdio.h>
        typedef struct { size_t type; char value[64]; void *info; } Value;
        typedef struct { size_t type; int goal; } Goal;
        typedef size_t n;
        #define TOOL(name, ...) void kokkosp_##name(__VA_ARGS__)
        TOOL(declare_input_type, char *s, n id, char *info) { printf("%s %zu %s,", s, id, info); }
        TOOL(declare_output_type, char *s, n id, char *info) { printf("%s %zu %s,", s, id, info); }
        TOOL(begin_context, n id) { printf("begin %zu,", id); }
        TOOL(declare_optimization_goal, n id, Goal g) { printf("%zu %zu %d,", id, g.type, g.goal); }
        TOOL(request_values, n id, n ins, Value *in, n outs, Value *out) {
            printf("%zu %zu %s %zu,", id, ins, in->value, outs);
            out->type = 99;
        }
        TOOL(end_context, n id, Value v) { printf("%zu %zu %s %p", id, v.type, v.value, v.info); }
    """
    tuner = compile_library(script(source, "tuner.c"), os.path.abspath("libtuner.so"))
    program = """
        class Value(c.Structure):
            _fields_ = ("type", c.c_size_t), ("value", c.c_char * 64), ("info", c.c_void_p)
        class Goal(c.Structure):
            _fields_ = ("type", c.c_size_t), ("goal", c.c_int)
        value = Value(0, b"team", 0x10)
        app.call("declare_input_type", "in", 1, "a")
        app.call("declare_output_type", "out", 2, "b")
        app.call("begin_context", 3)
        app.call("declare_optimization_goal", 3, Goal(4, 1))
        app.call("request_values", 3, 5, c.byref(Value(0, b"size")), 6, c.byref(value))
        app.call("end_context", 3, value)
    """
    done = run_native(program, **{kokkos.TOOLS_VARIABLE: f"{kokkos.library()};{tuner}"})
    assert done.stdout == "in 1 a,out 2 b,begin 3,3 4 1,3 5 size 6,3 99 team 0x10"


@c_engine_only
@pytest.mark.parametrize("nvtx_starts_first", [False, True])
def test_a_tool_that_got_the_events_directly_gets_no_replay(run_main, counters, nvtx_starts_first):
    attach_nvtx = """
import ctypes as c, os
no_module = c.CFUNCTYPE(c.c_int)(lambda: 0)
table = (c.c_void_p * 2)(16, c.cast(no_module, c.c_void_p))
get_table = c.CFUNCTYPE(c.c_void_p)(lambda: c.addressof(table))
assert c.CDLL(os.environ["NVTX_INJECTION64_PATH"]).InitializeInjectionNvtx2(get_table) == 1
"""
    program = native_command("app.kernel('axpy'); app.call('finalize_library')")
    program[-1] = attach_nvtx * nvtx_starts_first + program[-1]
    command = ["sh", "-c", shlex.join(program)]  # so that it is not taken for Python
    done = run_main("run", "-o", "t", "--tool", counters["declining"], "--", *command)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("count 1 for axpy") == 1


@c_engine_only
def test_the_exit_of_a_python_span_never_ends_a_native_one(python):
    """Python's spans and native ones are numbered separately, so their numbers can be equal."""
    source = f"""{IMPORT_FAKE_KOKKOS}
import kprof
app = Kokkos({kokkos.library()!r})
spans = [kprof.region("python") for _ in range(5000)]
with kprof.record("t"):
    for span in spans:
        with span:
            pass
    with app.span("native") as number:
        assert number < len(spans)
        for span in spans:
            span.__exit__(None, None, None)
        with kprof.region("inside"):
            pass
"""
    assert python("-c", source).returncode == 0
    assert Result("t").shape["native"] == {"inside": {}}
