"""Installing the patches: what is registered and saved, and what happens on failure."""

import io
import linecache
import math
import platform
import struct

import pytest
from elftools.elf.elffile import ELFFile
from numba import njit
from numba.core import caching, codegen, inline_closurecall, lowering
from numba.stencils import stencil, stencilparfor

from kprof.analysis.symbols.compiled import USER
from kprof.integrations.numba import lines
from kprof.integrations.numba.lines import failures, metadata, sources
from support.compiled_objects import installed

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the sampler needs x86-64")


def compile_sine():
    function = njit(lambda x: math.sin(x))
    assert function(1.0) == math.sin(1.0)
    return function


def test_undoing_leaves_numba_as_it_was():
    owners = [
        caching.Cache,
        codegen.JITCodeLibrary,
        inline_closurecall,
        inline_closurecall.InlineWorker,
        lowering.BaseLower,
        stencil.StencilFunc,
        stencilparfor.StencilPass,
    ]
    before = [dict(vars(owner)) for owner in owners]
    with installed(recompile=True) as engine:
        assert all(vars(owner) != old for owner, old in zip(owners, before, strict=True))
    assert [dict(vars(owner)) for owner in owners] == before
    (text,) = compile_sine().inspect_llvm().values()
    assert "!dbg" not in text
    assert engine.objects == []


# Without wrappers nothing in the object can throw, so LLVM writes .debug_frame and not .eh_frame.
@pytest.mark.parametrize(("bare", "common_id"), [(False, bytes(4)), (True, b"\xff" * 4)])
def test_an_object_is_registered_at_its_address_with_its_unwind_tables(bare, common_id):
    with installed() as engine:
        jit = njit("f8(f8)", no_cpython_wrapper=bare, no_cfunc_wrapper=bare)
        (result,) = jit(lambda x: math.sin(x) + 1).overloads.values()
    registered = engine.objects[-1]
    elf = ELFFile(io.BytesIO(registered.data))
    symbols = elf.get_section_by_name(".symtab").iter_symbols()
    functions = {each.name: each for each in symbols if each["st_info"]["type"] == "STT_FUNC"}
    name = result.fndesc.mangled_name
    address = result.library.get_pointer_to_function(name)
    assert registered.address + functions[name]["st_value"] == address

    entries = list(struct.iter_unpack("<IIII", registered.unwind_entries))
    extents = sorted((each["st_value"], each["st_size"]) for each in functions.values())
    assert [entry[:2] for entry in entries] == extents
    common_ids = {registered.data[cie + 4 : cie + 8] for _, _, _, cie in entries}
    assert common_ids == {common_id}


def test_a_cells_source_is_saved_once_for_each_recording(monkeypatch):
    name, text = "<cell 1>", "def twice(x):\n    return 2 * x  # \N{GREEK SMALL LETTER PI}\n"
    monkeypatch.setattr(sources, "_texts", {})
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    scope = {}
    exec(compile(text, name, "exec"), scope)
    with installed() as engine:
        twice = njit(scope["twice"])
        assert (twice(1), twice(1.5)) == (2, 3.0)
        assert engine.sources == [(name, text)]
        lines.save_sources()
        assert engine.sources == [(name, text)] * 2
    assert (("twice", name, 1, 2, USER),) in engine.frames()
    with installed() as engine:
        assert engine.sources == [(name, text)]


def fail(*args):
    raise RuntimeError("numba has changed")


def write_invalid_location(self, scope, line, calls=()):
    return self._module.add_debug_info("DILocation", {"no_such_field": line, "scope": scope})


@pytest.mark.parametrize(
    "sabotage",
    [
        lambda patch: patch.delattr(stencilparfor.StencilPass, "_mk_stencil_parfor"),
        lambda patch: patch.setattr(metadata.ModuleMetadata, "__init__", fail),
        lambda patch: patch.setattr(metadata.ModuleMetadata, "add_function", fail),
        lambda patch: patch.setattr(metadata.ModuleMetadata, "location", fail),
        lambda patch: patch.setattr(metadata.ModuleMetadata, "location", write_invalid_location),
        lambda patch: patch.setattr("kprof.integrations.numba.lines.objects.LoadedObject", fail),
    ],
    ids=["missing method", "module", "function", "location", "rejected by LLVM", "object"],
)
def test_a_failure_gives_one_notice_and_the_program_runs(sabotage, monkeypatch, capfd):
    monkeypatch.setattr(failures, "_has_reported", False)
    sabotage(monkeypatch)
    with installed():
        sine = compile_sine()
        assert njit(lambda x: sine(x) + 1)(0.0) == 1.0
    (notice,) = capfd.readouterr().err.splitlines()
    assert notice.startswith("kprof: some numba code will be reported without its lines (")
