"""Whole programs with kprof as their Kokkos tool. Under `python -S`, Python has no part in it."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import kprof
from kprof import events as ev
from kprof.core import kokkos
from kprof.core.options import parse_size
from kprof.launcher.kokkos import inspect_command
from kprof.tracefile.directory import host
from kprof.tracefile.header import read_header
from support.helpers import TESTS, Result, assert_one_line_error, c_engine_only, only_file
from support.kokkos_helpers import build_counter, counts_in
from support.strict_tool import compiled

START = f"import os, sys; sys.path.append({str(TESTS)!r})\nfrom support.fake_kokkos import *\n"


def native(source):
    source = f"{START}k = Kokkos().initialize()\n{textwrap.dedent(source)}"
    return [sys.executable, "-S", "-c", source]


@pytest.fixture
def job(python):
    """Run a program as a job script would, with two variables and no launcher."""

    def run(source, *args, **variables):
        variables = {kokkos.TOOLS: kokkos.library(), "KPROF_OUTPUT": "t", **variables}
        return python(*native(source)[1:], *args, env=variables)

    return run


@pytest.fixture(scope="module")
def counters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    return {"fencing": build_counter(folder), "declining": build_counter(folder, "-DDECLINE")}


@c_engine_only
def test_kprof_run_reports_on_a_program_and_replays_it_to_tools(cli):
    program = native("""
        k.kernel("axpy")
        print(k.fencing, "/disk/" in open("/proc/self/maps").read())
        sys.exit(3)
    """)
    done = cli("run", "-o", "t", "--local-dir", "disk", "--tool", "logger", "--", *program)
    assert (done.returncode, done.stdout) == (3, "False True\n")
    assert 'BeginParallelForEvent: {name = "axpy"' in done.stderr
    assert "Top kernels" in done.stderr
    result = Result("t")
    assert (result.calls, result["complete"], result.codes) == ({"axpy": 1}, True, [])
    assert result["overhead_ns"] > 0
    assert result["meta"]["metadata"] == {"Kokkos Version": "9.8.7"}
    assert result["meta"]["versions"] == {"kprof": kprof.__version__, "kokkos": "9.8.7"}
    assert next(result.trace.events()) == ev.DeclareMetadataEvent("Kokkos Version", "9.8.7")
    listed = cli("events", "t", "--type", "declare_metadata").stdout
    assert listed.endswith('DeclareMetadataEvent: {key = "Kokkos Version", value = "9.8.7"}\n')


@c_engine_only
def test_a_job_script_needs_two_variables_and_gets_pythons_header(job):
    words = ['"a" \\ \n é 求 😀', os.fsdecode(b"\xff\xe2\x82 \xc0\x80"), ""]
    done = job("os.chdir('/'); k.kernel('a')", *words, KPROF_OUTPUT="new/t/")
    assert (done.returncode, done.stderr) == (0, "")
    assert (Result("new/t").calls, Result("new/t")["complete"]) == ({"a": 1}, True)
    assert os.stat("new/t").st_mode & 0o777 == 0o700
    meta = read_header(only_file("new/t")).meta
    assert meta["command"][-3:] == words
    assert (meta["host"], meta["clock_domain"]) == (host.host_name(), host.clock_domain())
    assert "holds an earlier run" in job("k.kernel('a')", KPROF_OUTPUT="new/t").stderr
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
def test_ranks_are_found_as_python_finds_them(job, monkeypatch, variables):
    for word in variables.split():
        monkeypatch.setenv(*word.split("="))
    job("")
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
def test_a_bad_setting_is_named_and_the_program_goes_on(job, script, variables, words):
    script("precious", "thesis.tex")
    done = job("k.kernel('a'); print('done')", **variables)
    assert (done.returncode, done.stdout, os.listdir()) == (0, "done\n", ["thesis.tex"])
    assert done.stderr.startswith("kprof: not recording: ")
    assert words in done.stderr


@c_engine_only
@pytest.mark.parametrize("size", ["32K", " 0.05 mib", "41kB", "30000B"])
def test_past_the_size_limit_events_are_counted(job, size):
    job("for _ in range(2000): k.kernel('a')", KPROF_MAX_SIZE=size)
    result = Result("t")
    assert os.path.getsize(only_file("t")) == parse_size(size) // 4096 * 4096
    with pytest.warns(RuntimeWarning, match="size limit"):
        assert len(list(result.trace.events())) + result["dropped_events"] == 4001


@c_engine_only
def test_a_kill_loses_nothing(job):
    job("k.kernel('done'); k.begin('running'); os.kill(os.getpid(), 9)")
    result = Result("t")
    assert (result.row("done")["calls"], result.row("running")["unfinished"]) == (1, 1)
    assert (result["complete"], result.codes[0]) == (False, "killed")


@c_engine_only
def test_a_fork_gets_its_own_file_and_finalize_ends_the_record(job):
    job("""
        k.call("push_profile_region", "forgotten")
        with k.span("across"):
            child = os.fork()
        k.kernel("parent" if child else "child")
        if child:
            os.wait()
            k.call("finalize_library")
        os._exit(0)
    """)
    result = Result("t")
    assert result.shape == {"forgotten": {"across": {}, "parent": {}}, "child": {}}
    assert (result["processes"], result["complete"], result.calls["across"]) == (2, True, 1)
    assert "Add Kokkos::Profiling::popRegion()" in result["findings"][0]["message"]


@c_engine_only
def test_a_program_that_starts_paused_resumes_by_a_mark_and_keeps_its_metadata(job):
    source = "k.kernel('warm-up'); k.call('profile_event', 'kprof.resume'); k.kernel('timed')"
    job(source, KPROF_START_PAUSED="1")
    result = Result("t")
    assert (result.calls, result["marks"]) == ({"timed": 1}, [])
    assert result["paused_ns"] > 0
    assert result["meta"]["metadata"] == {"Kokkos Version": "9.8.7"}


@c_engine_only
@pytest.mark.parametrize("fence", [False, True])
def test_unfenced_times_on_a_device_are_marked_as_launch_times(job, fence):
    source = "print(k.fencing); k.kernel('host')\nfor _ in range(1000): k.kernel('gpu', dev_id=HIP)"
    assert job(source, KPROF_FENCE=str(int(fence))).stdout == f"{fence}\n"
    result = Result("t")
    assert [result.row(name)["launch_only"] for name in ("host", "gpu")] == [False, not fence]
    assert ("launch-only" in result.advice) is not fence
    assert ("launch time only" in str(result.trace.summary())) is not fence
    assert fence or "tiny-kernels" not in result.advice


@c_engine_only
@pytest.mark.parametrize("tool", ["fencing", "declining"])
def test_the_users_tool_keeps_its_ids_settings_and_arguments(job, counters, tool):
    source = """
        print(k.fencing, flush=True)
        k.call("provide_tool_programming_interface", 1, Actions((c.c_void_p * 32)(77)))
        k.call("parse_args", 1, (c.c_char_p * 1)(b"--theirs"))
        with k.span("outer"):
            k.kernel("inner", "parallel_reduce")  # its end calls the tool's own end_parallel_for
            k.kernel("last", "fence")
        for name in "ab":
            section = k.section(name)
            for step in ("start", "stop", "destroy"):
                k.call(f"{step}_profile_section", section)
        k.allocate("Cuda", "x", 4096, 80)
        k.call("finalize_library")
    """
    listed = f"{kokkos.library()};{kokkos.library()};{counters[tool]}"
    done = job(source, **{kokkos.TOOLS: listed})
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
def test_a_missing_next_tool_is_named(job):
    done = job("k.kernel('a')", **{kokkos.TOOLS: f"{kokkos.library()};./gone.so"})
    assert "gone.so" in done.stderr
    assert Result("t").calls == {"a": 1}


@c_engine_only
def test_a_child_joins_every_recording_of_its_python_parent():
    with kprof.record("a b:é") as outer:
        with kprof.record() as inner:
            subprocess.run(native("k.kernel('both')"), check=True)
        kprof.pause()
        subprocess.run(native("k.kernel('paused')"), check=True)
    for result in (Result(outer), Result(inner)):
        assert (result.calls, result["complete"]) == ({"both": 1}, True)
    assert [process["worker"] for process in Result(inner)["meta"]["processes"]] == [False, True]


@c_engine_only
def test_ranks_that_python_starts_are_main_processes_and_use_its_local_folder(tmp_path):
    source = "k.kernel('a'); print([l for l in open('/proc/self/maps') if '.kpt' in l][0])"
    with kprof.record("t", local_dir=tmp_path / "disk"):
        rank = os.environ | {"PMI_RANK": "1", "PMI_SIZE": "2"}
        assert f"{tmp_path}/disk/" in subprocess.check_output(native(source), env=rank, text=True)
    process = Result("t")["meta"]["processes"][-1]
    assert (process["rank"], process["worker"], Result("t").calls) == (1, False, {"a": 1})


@c_engine_only
def test_a_later_recording_gets_kernels_and_metadata_too(python):
    source = """
        import kprof
        with kprof.register(print):
            k = Kokkos().initialize()
        with kprof.record("t"):
            k.kernel("a")
    """
    done = python("-c", START + textwrap.dedent(source))
    assert (done.stdout.partition(":")[0], done.stderr) == ("DeclareMetadataEvent", "")
    assert (Result("t").calls, Result("t")["meta"]["versions"]["kokkos"]) == ({"a": 1}, "9.8.7")


@c_engine_only
def test_nothing_is_counted_twice_if_kprof_is_imported_after_kokkos_starts(python):
    source = "k = Kokkos().initialize(); k.kernel('before'); import kprof; k.kernel('after')"
    python("-c", START + source, env={kokkos.TOOLS: kokkos.library(), "KPROF_OUTPUT": "t"})
    assert (Result("t").calls, Result("t")["complete"]) == ({"before": 1, "after": 1}, True)


def test_doctor_gives_the_library_or_says_that_there_is_none(cli):
    done = cli("doctor", "--kokkos-library")
    if kokkos.library():
        assert done.stdout == f"{kokkos.library()}\n"
    else:
        assert_one_line_error(done, "the Python engine cannot record Kokkos")
        assert "the Python engine cannot record Kokkos" in cli("run", "--", "true").stderr


def test_the_old_variable_is_only_for_programs_with_an_old_kokkos(script, tmp_path):
    (tmp_path / "old").write_bytes(b"\x7fELF KOKKOS_PROFILE_LIBRARY")
    (tmp_path / "new").write_bytes(b"\x7fELF KOKKOS_PROFILE_LIBRARY KOKKOS_TOOLS_LIBS")
    os.chmod("old", 0o755)
    script("#!/bin/sh\ncd .; ./job.sh\nsrun ./old --fast", "job.sh")
    os.mkfifo("pipe")

    def is_old(*command):
        return inspect_command(command).is_old

    assert is_old("mpirun", "old") and is_old("sh", "job.sh") and is_old("sh", "-c", "./old >x")
    assert not is_old("./new", "./pipe", "./missing")


def test_neither_data_files_nor_debugging_data_are_searched(script, tmp_path):
    (tmp_path / "core").write_bytes(b"\x7fELF KOKKOS_PROFILE_LIBRARY")
    assert not inspect_command(["python", script("open('./core')")]).is_old
    program = Path(shutil.which("true")).read_bytes()
    (tmp_path / "after").write_bytes(program + b"KOKKOS_PROFILE_LIBRARY")
    (tmp_path / "within").write_bytes(program.replace(b"/lib", b"KOKKOS_PROFILE_LIBRARY", 1))
    (tmp_path / "torn").write_bytes(program[:70] + b"KOKKOS_PROFILE_LIBRARY")
    assert [inspect_command([name]).is_old for name in ("after", "within", "torn")] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("line", "is_old", "clashes"),
    [
        ("export KOKKOS_PROFILE_LIBRARY=a.so", False, True),
        ("setenv KOKKOS_PROFILE_LIBRARY a.so", False, True),
        ("os.environ['KOKKOS_PROFILE_LIBRARY'] = a", False, True),
        ("os.environ.setdefault('KOKKOS_PROFILE_LIBRARY', a)", False, True),
        ("run(app, env={'KOKKOS_PROFILE_LIBRARY': a})", False, True),
        ("  # export KOKKOS_PROFILE_LIBRARY=a.so", False, False),
        ("echo $KOKKOS_PROFILE_LIBRARY: ${KOKKOS_PROFILE_LIBRARY:-none}", False, False),
        ("print(os.getenv('KOKKOS_PROFILE_LIBRARY'))", False, False),
        ("export KOKKOS_TOOLS_LIBS=a.so", False, False),
        ("export KOKKOS_TOOLS_LIBS=a.so", True, True),
        ("app --kokkos-tools-library a.so", True, True),
    ],
)
def test_a_programs_own_choice_of_tool_is_noticed(script, monkeypatch, line, is_old, clashes):
    if is_old:
        monkeypatch.setenv(kokkos.OLD_TOOLS, "")
    assert bool(inspect_command(["sh", script(line, "job.sh")]).conflict) is clashes


@c_engine_only
def test_kprof_is_not_added_where_kokkos_would_abort_on_it(script, cli):
    source = """
        import os
        os.environ["KOKKOS_PROFILE_LIBRARY"] = "theirs.so"
        print(os.environ.get("KOKKOS_TOOLS_LIBS"))
    """
    done = cli("run", script(source))
    assert done.stdout == "None\n" and "not adding kprof" in done.stderr


@c_engine_only
def test_tuning_calls_reach_the_next_tool_whole(job, script):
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
    tuner = compiled(script(source, "tuner.c"), os.path.abspath("libtuner.so"))
    program = """
        class Value(c.Structure):
            _fields_ = ("type", c.c_size_t), ("value", c.c_char * 64), ("info", c.c_void_p)
        class Goal(c.Structure):
            _fields_ = ("type", c.c_size_t), ("goal", c.c_int)
        value = Value(0, b"team", 0x10)
        k.call("declare_input_type", "in", 1, "a")
        k.call("declare_output_type", "out", 2, "b")
        k.call("begin_context", 3)
        k.call("declare_optimization_goal", 3, Goal(4, 1))
        k.call("request_values", 3, 5, c.byref(Value(0, b"size")), 6, c.byref(value))
        k.call("end_context", 3, value)
    """
    done = job(program, **{kokkos.TOOLS: f"{kokkos.library()};{tuner}"})
    assert done.stdout == "in 1 a,out 2 b,begin 3,3 4 1,3 5 size 6,3 99 team 0x10"
