"""What a release has made public keeps working, and what it has stored still opens."""

import importlib
import json
import pickle
import re

import pytest

import kprof
from kprof.core.backend import engine
from support.helpers import REPOSITORY, c_engine_only
from support.public_surface import (
    LIST,
    SMALL_TRACE,
    finding_codes,
    literal_codes,
    surface,
    update,
    variables,
)

TESTS = str(REPOSITORY / "tests")
STORED = sorted((REPOSITORY / "tests/stored").glob("*/*.json"))

IS_C_ENGINE = engine.__name__ == "kprof._native._engine"
ENGINE_MODULE = engine.__name__ if IS_C_ENGINE else "kprof.core.pyengine.spans"
# The public classes and functions of commit bb8f7b4, by (public module, defining module).
PICKLED_NAMES = {
    ("kprof", "kprof.core.annotations"): "Annotation fence kernel region",
    ("kprof", "kprof.core.eventset"): "EventSet get_callback_from_eventset",
    ("kprof", "kprof.core.foreign"): "copying waiting",
    ("kprof", ENGINE_MODULE): "mark pop_region push_region",
    ("kprof", "kprof.core.registry"): """
        Registration emit get_callback_setter get_callbacks register set_callbacks
    """,
    ("kprof", "kprof.core.sections"): "Section",
    ("kprof", "kprof.core.sinks"): "pause resume",
    ("kprof", "kprof.integrations.arrays"): "label",
    ("kprof", "kprof.recording"): "Recording record",
    ("kprof", "kprof.spaces"): "CompileError",
    ("kprof", "kprof.spaces.atomics"): "atomic_add",
    ("kprof", "kprof.spaces.base"): "Space",
    ("kprof", "kprof.spaces.copies"): "deep_copy",
    ("kprof", "kprof.spaces.cuda"): "Cuda",
    ("kprof", "kprof.spaces.host"): "Serial Threads",
    ("kprof", "kprof.spaces.patterns"): "parallel_for parallel_reduce parallel_scan",
    ("kprof", "kprof.spaces.view"): "View",
    ("kprof", "kprof.trace"): "Summary Trace load",
    ("kprof", "kprof.tracefile.errors"): "TraceError",
    ("kprof.events", "kprof.common.devices"): "device_id space_name",
    ("kprof.events", "kprof.events._catalog"): "get_name paired_event",
    ("kprof.events", "kprof.events._types"): """
        AllocDescriptor AllocateDataEvent BeginCompileEvent BeginDeepCopyEvent BeginEvent
        BeginFenceEvent BeginParallelForEvent BeginParallelReduceEvent BeginParallelScanEvent
        CreateProfileSectionEvent DataEvent DeallocateDataEvent DeclareMetadataEvent
        DestroyProfileSectionEvent DeviceTimeEvent DualViewEvent DualViewModifyEvent
        DualViewSyncEvent EndCompileEvent EndDeepCopyEvent EndEvent EndFenceEvent
        EndParallelForEvent EndParallelReduceEvent EndParallelScanEvent Event NamedEvent
        PopRegionEvent ProfileEvent ProfileSectionManipulationEvent PushRegionEvent
        StartProfileSectionEvent StopProfileSectionEvent
    """,
    ("kprof.listeners", "kprof.listeners._filters"): "Filtered every_nth filtered",
    ("kprof.listeners", "kprof.listeners._matchers"): """
        Matcher name_matches named of_type on_space where with_id
    """,
    ("kprof.listeners", "kprof.listeners._recorder"): "Logger Recorder",
    ("kprof.listeners", "kprof.listeners._scopes"): "end_of in_region in_section paired",
    ("kprof.listeners", "kprof.listeners._sequence"): "SequenceTimer",
    ("kprof.listeners", "kprof.listeners._timers"): "KernelTimer RegionTimer Timer",
    ("kprof.listeners", "kprof.listeners._timing"): "Timing",
    ("kprof.listeners.kokkos", "kprof.listeners.kokkos"): "KokkosTool",
    ("kprof.listeners.nvtx", "kprof.listeners.nvtx"): "NvtxTool",
    ("kprof.testing", "kprof.testing._budget"): "assert_budget budget",
    ("kprof.testing", "kprof.testing._capture"): "capture",
    ("kprof.testing", "kprof.testing._sequence"): "assert_sequence",
}


def test_nothing_that_is_listed_as_public_has_been_removed():
    assert sorted(set(LIST.read_text().splitlines()) - set(surface())) == []


def test_everything_public_is_listed():
    """To add new lines to the list, run `python tests/support/public_surface.py`."""
    assert sorted(set(surface()) - set(LIST.read_text().splitlines())) == []


def test_a_finding_code_cannot_escape_the_list():
    source = "schema.finding('one', 'info'); row_finding('two', row); draw_finding('other')"
    assert sorted(literal_codes("new.py", source)) == ["one", "two"]
    with pytest.raises(ValueError, match=r"new\.py:1: write the finding's code as a literal"):
        list(literal_codes("new.py", "finding(code, 'info')"))


def test_every_finding_code_is_documented():
    pages = ("docs/reference/summary.md", "docs/guides/comparing.md")
    text = "".join((REPOSITORY / page).read_text() for page in pages)
    assert {code for code in finding_codes() if f"`{code}`" not in text} == set()


def test_a_parquet_export_has_the_listed_columns_of_spans(run_main, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    run_main("export", SMALL_TRACE, "-o", tmp_path / "spans.parquet")
    listed = re.findall(r"^spans column (\w+)", LIST.read_text(), re.MULTILINE)
    assert sorted(parquet.read_schema(tmp_path / "spans.parquet").names) == listed


@pytest.mark.parametrize(("public_module", "defining_module"), PICKLED_NAMES)
def test_a_public_name_is_pickled_as_it_was_when_released(public_module, defining_module):
    """Pickles hold a module and a qualified name, and reach numba's caches and other releases."""
    for name in PICKLED_NAMES[public_module, defining_module].split():
        value = getattr(importlib.import_module(public_module), name)
        assert (value.__module__, value.__qualname__) == (defining_module, name)
        assert pickle.loads(f"c{defining_module}\n{name}\n.".encode()) is value


def test_updating_the_list_adds_lines_and_drops_none(tmp_path):
    path = tmp_path / "public.txt"
    path.write_text("kprof.mark(name)\n")
    update(path)
    assert path.read_text().splitlines() == surface()

    path.write_text("kprof.gone()\n")
    with pytest.raises(SystemExit, match=r"kprof\.gone"):
        update(path)
    assert path.read_text() == "kprof.gone()\n"


def test_every_variable_that_kprof_reads_is_documented():
    sources = [p for p in (REPOSITORY / "kprof").rglob("*") if p.suffix in (".py", ".c")]
    read = {name for path in sources for name in re.findall(r'"(KPROF_\w+)"', path.read_text())}
    assert read - {"KPROF_ENTER"} == variables()


def only_keys_of(old, new):
    """Return `new` without the keys that later releases have added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: only_keys_of(old[key], new[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(only_keys_of, old, new))
    return new


@pytest.mark.filterwarnings("ignore:.*timeline")  # a folded trace lacks some events
@pytest.mark.filterwarnings("ignore:.*could not create its trace file")
@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_trace_gives_what_its_own_release_read_in_it(path):
    then, trace = json.loads(path.read_text()), kprof.load(path.with_suffix(""))
    assert [f"{e.time_ns} {e.pid} {e.track_id} {e}" for e in trace.events()] == then["events"]

    old, new = then["summary"], trace.summary().to_dict()
    old_findings, new_findings = (
        {(found["code"], found["name"]) for found in summary.pop("findings")}
        for summary in (old, new)
    )
    assert old_findings <= new_findings
    assert only_keys_of(old, new) == old


def test_a_stored_summary_can_be_compared_with_its_trace(cli, tmp_path):
    for path in (path for path in STORED if path.stem == "everything"):
        (tmp_path / "old.json").write_text(json.dumps(json.loads(path.read_text())["summary"]))
        done = cli("diff", "old.json", path.with_suffix(""), "--fail-above", "1")
        assert (done.returncode, done.stderr) == (0, "")
        assert "sum" in done.stdout


@pytest.mark.parametrize("case", ["everything", pytest.param("details", marks=c_engine_only)])
def test_the_program_for_the_next_stored_trace_runs_to_its_end(cli, case):
    done = cli("run", f"{TESTS}/stored/program.py", case, "t", env={"PYTHONPATH": TESTS})
    assert done.returncode == 0, done.stderr
