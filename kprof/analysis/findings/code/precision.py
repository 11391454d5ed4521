"""`double-precision`: PyTorch multiplies matrices in float64, which takes twice as long."""

import ast
from collections.abc import Iterator

from kprof.analysis.findings.code.hot_code import HotCode, HotFile, native_ns
from kprof.analysis.schema import Finding, finding
from kprof.common.text import join_with_and, short_path
from kprof.common.units import duration

_PRODUCT = "float64 matmul"
_SAVED_SHARE = 0.5  # a vector register holds twice as many float32 values
_MAX_LISTED_LINES = 5


def double_precision(code: HotCode) -> Iterator[Finding]:
    """Yield one finding for the whole run, since `backward()` is often in another file."""
    lines = [line for line in code.summary["lines"] if native_ns([line], "torch", [_PRODUCT])]
    product_ns = native_ns(lines, "torch", [_PRODUCT])
    if not lines or not (saving_ns := code.saving_ns(lines, _SAVED_SHARE * product_ns)):
        return
    path, number = lines[0]["file"], lines[0]["line"]
    where = "NumPy's arrays are float64, and so are tensors made from them."
    for file in code.files:
        if numbers := _lines_with_float64(file):
            path, number = file.path, numbers[0]
            shown = list(map(str, numbers))
            if len(shown) > _MAX_LISTED_LINES:
                shown[_MAX_LISTED_LINES - 1 :] = ["others"]
            noun = "lines" if numbers[1:] else "line"
            listing = join_with_and(shown)
            where = f"{short_path(path)} asks for float64 on {noun} {listing}."
            break
    message = (
        f"PyTorch spent {duration(product_ns)} multiplying float64 matrices. {where} If 7 digits "
        "are enough, make the model and its data float32, with .float()."
    )
    yield finding(
        "double-precision",
        "info",
        lines[0]["function"],
        message,
        file=path,
        line=number,
        saving_ns=saving_ns,
        product_ns=product_ns,
    )


def _lines_with_float64(file: HotFile) -> list[int]:
    """Return the lines that have `torch.float64`, `torch.double` or `.double()`."""
    nodes = (node for node in ast.walk(file.tree.module) if isinstance(node, ast.Attribute))
    return sorted(
        {
            node.lineno
            for node in nodes
            if node.attr == "double" or file.tree.full_name(node) == "torch.float64"
        }
    )
