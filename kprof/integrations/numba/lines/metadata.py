"""Writes the LLVM metadata from which LLVM makes a module's line tables."""

import json
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from kprof.common.compiled_code import NUMBA_PREFIX, USER_PREFIX
from kprof.integrations.numba.lines.inlining import Function, InlinedCalls
from kprof.integrations.numba.lines.sources import is_internal_file

_UNITS = "llvm.dbg.cu"
_FLAGS = "llvm.module.flags"
# The same as numba's under `debug=True`, since LLVM warns if linked modules differ.
_MODULE_FLAGS = {"Dwarf Version": 4, "Debug Info Version": 3}
_WARN_IF_DIFFERENT = 2


class ModuleMetadata:
    """The line tables of one llvmlite module. They describe no variables and no types."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._function_count = 0
        self._inlined_functions: dict[Function, Any] = {}
        self._type = module.add_debug_info("DISubroutineType", {"types": []})
        self._unit = module.add_debug_info(
            "DICompileUnit",
            {
                "language": ir.DIToken("DW_LANG_Python"),
                "file": self._file("<numba>"),
                "producer": "kprof",
                "isOptimized": True,
                "emissionKind": ir.DIToken("LineTablesOnly"),
                "debugInfoForProfiling": True,  # keeps each function's file and first line
                "nameTableKind": ir.DIToken("None"),
            },
            is_distinct=True,
        )
        module.add_named_metadata(_UNITS, self._unit)
        for name, value in _MODULE_FLAGS.items():
            integer = ir.IntType(32)
            module.add_named_metadata(_FLAGS, [integer(_WARN_IF_DIFFERENT), name, integer(value)])

    def _file(self, path: str) -> Any:
        return self._module.add_debug_info("DIFile", {"directory": "", "filename": _valid(path)})

    def add_function(self, function: Function, prefix: str) -> Any:
        """Describe a function, and return its scope. `prefix` says whose code it is."""
        name, path, first_line = function
        self._function_count += 1
        file = self._file(path)
        return self._module.add_debug_info(
            "DISubprogram",
            {
                "name": _valid(name),
                "linkageName": f"{prefix}{self._function_count}",
                "scope": file,
                "file": file,
                "line": first_line,
                "scopeLine": first_line,
                "type": self._type,
                "isDefinition": True,
                "isOptimized": True,
                "unit": self._unit,
            },
            is_distinct=True,
        )

    def location(self, scope: Any, line: int, calls: InlinedCalls = ()) -> Any:
        """Return the location of a line in the function `scope`, or inlined there by `calls`."""
        operands = {"line": max(line, 0), "scope": scope}
        if calls:
            callee, call_line = calls[0]
            if callee not in self._inlined_functions:
                self._inlined_functions[callee] = self.add_function(callee, _prefix_of(callee))
            operands["scope"] = self._inlined_functions[callee]
            operands["inlinedAt"] = self.location(scope, call_line, calls[1:])
        return self._module.add_debug_info("DILocation", operands)


def _prefix_of(function: Function) -> str:
    return NUMBA_PREFIX if is_internal_file(function[1]) else USER_PREFIX


def calls_in(function: Any) -> Iterator[Any]:
    """Yield the call instructions of an llvmlite function."""
    for block in function.blocks:
        yield from (each for each in block.instructions if isinstance(each, ir.CallInstr))


def is_math_call(call: Any) -> bool:
    """Whether a call may be of a function such as `exp`. numba's own functions return a status."""
    returns_float = isinstance(call.type, ir.FloatType | ir.DoubleType)
    return returns_float and isinstance(call.callee, ir.Function)


def list_math_calls(scope: Any, function: Any) -> None:
    """Append the positions of a function's calls of `exp` and the like to its linkage name.

    kprof/common/compiled_code.py has the format and the reason.
    """
    positions: dict[str, list[Any]] = {}
    for call in calls_in(function):
        if is_math_call(call):
            name = call.callee.name
            if name.startswith("llvm."):  # such as llvm.exp.f32, which becomes a call of expf
                name = name.split(".")[1] + ("f" if isinstance(call.type, ir.FloatType) else "")
            frames = list(_frames_of(call.metadata["dbg"]))
            if frames not in positions.setdefault(name, []):
                positions[name].append(frames)
    if positions:
        operands = dict(scope.operands)
        operands["linkageName"] += " " + json.dumps(positions, separators=(",", ":"))
        scope.operands = tuple(operands.items())


def _frames_of(location: Any) -> Iterator[list[str | int]]:
    """Yield the frames of a location, innermost first, as `list_math_calls` writes them."""
    while location is not None:
        operands = dict(location.operands)
        function = dict(operands["scope"].operands)
        prefix, file = function["linkageName"].rstrip("0123456789"), dict(function["file"].operands)
        yield [function["name"], prefix, file["filename"], function["line"], operands["line"]]
        location = operands.get("inlinedAt")


def has_debug_info(module: Any) -> bool:
    return _UNITS in module.namedmetadata


def locate_calls(function: Any, default: Any) -> None:
    """Give each call that has no location that of the instruction before it, or else `default`.

    LLVM requires one on any call that it could inline. numba gives none to the calls that release
    a variable, which follow its last use.
    """
    for block in function.blocks:
        location = default
        for instruction in block.instructions:
            location = instruction.metadata.get("dbg", location)
            if isinstance(instruction, ir.CallInstr):
                instruction.metadata["dbg"] = location


def locate_all(function: Any, location: Any) -> None:
    """Give every instruction of a function the same location."""
    for block in function.blocks:
        for instruction in block.instructions:
            instruction.metadata["dbg"] = location


def remove_debug_info(module: Any) -> None:
    """Remove all that `ModuleMetadata` has added to a module."""
    module.namedmetadata.pop(_UNITS, None)
    module.namedmetadata.pop(_FLAGS, None)
    for function in module.functions:
        function.metadata.pop("dbg", None)
        for block in function.blocks:
            for instruction in block.instructions:
                if instruction.metadata.pop("dbg", None) is not None:
                    instruction._clear_string_cache()
    # Nodes are printed even if nothing refers to them. They are numbered, so none can be deleted.
    for index, node in enumerate(module.metadata):
        if isinstance(node, ir.DIValue):
            module.metadata[index] = f"{node.get_reference()} = !{{}}"


def _valid(text: str) -> str:
    """Replace what cannot be encoded, such as the undecodable bytes of a path."""
    return text.encode(errors="replace").decode()
