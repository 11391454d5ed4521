"""Keeps annotations from stopping numba's loop lifting.

In object mode, numba moves each outermost loop into a function of its own, and compiles that in
nopython mode if it can. The block before the loop moves with it, and each variable that the block
after the loop uses becomes an argument. One Python object among those makes the loop run in object
mode, about 100 times slower. A `with` block changes both blocks, so this restores them.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import ir, ir_utils, postproc
from numba.core.analysis import compute_cfg_from_blocks, find_top_level_loops
from numba.core.untyped_passes import CanonicalizeLoopEntry, CanonicalizeLoopExit

from kprof.integrations.numba.jit.ir_values import is_call, value_of
from kprof.integrations.numba.jit.rewrite import was_rewritten
from kprof.integrations.numba.jit.sites import Site
from kprof.integrations.patches import Patches

RunPass = Callable[[Any, Any], Any]


def install() -> None:
    """Hook the two passes with which object mode prepares its loops."""
    Patches().wrap(CanonicalizeLoopEntry, "run_pass", _merging_blocks_first)
    Patches().wrap(CanonicalizeLoopExit, "run_pass", _separating_sites_after)


def _merging_blocks_first(run_pass: RunPass) -> RunPass:
    """Remove the jumps that `with` blocks add, so that numba sees the bare function's blocks."""

    @functools.wraps(run_pass)
    def merge_and_run(compiler_pass: Any, state: Any) -> Any:
        if was_rewritten(state.func_ir):
            ir_utils.merge_adjacent_blocks(state.func_ir.blocks)
        return run_pass(compiler_pass, state)

    return merge_and_run


def _separating_sites_after(run_pass: RunPass) -> RunPass:
    @functools.wraps(run_pass)
    def run_and_separate(compiler_pass: Any, state: Any) -> Any:
        changed = run_pass(compiler_pass, state)
        if not was_rewritten(state.func_ir):
            return changed
        _separate_sites(state.func_ir)
        return True

    return run_and_separate


def _separate_sites(func_ir: Any) -> None:
    """Move the annotations before and after each outermost loop into blocks that are not lifted."""
    blocks = func_ir.blocks
    # A block that begins inside a loop can end after it, at a `break`. numba then passes the
    # variable of the open span to the loop, so it must have a value even before the block begins.
    blocks[min(blocks)].body[func_ir.arg_count : func_ir.arg_count] = [
        ir.Assign(ir.Const(None, block.loc), block.body[index].target, block.loc)
        for block in blocks.values()
        for index in _site_positions(func_ir, block)
    ]
    loops = list(find_top_level_loops(compute_cfg_from_blocks(blocks)))
    # One loop's exit can be the next loop's entry. Splitting an entry first leaves the label on
    # the part that follows the earlier loop.
    for label in {label for loop in loops for label in loop.entries}:
        if positions := _site_positions(func_ir, blocks[label]):
            _split(blocks, label, positions[-1] + 1)
    for label in {label for loop in loops for label in loop.exits}:
        if _site_positions(func_ir, blocks[label]):
            _split(blocks, label, 0)
    func_ir.blocks = ir_utils.rename_labels(blocks)
    func_ir._reset_analysis_variables()
    func_ir.variable_lifetime = postproc.VariableLifetime(func_ir.blocks)


def _site_positions(func_ir: Any, block: Any) -> list[int]:
    """Return the index of each call of a site in `block`.

    Those around a call of a decorated global function are left out: they can be lifted with it.
    """
    return [
        index
        for index, statement in enumerate(block.body)
        if isinstance(statement, ir.Assign)
        and is_call(statement.value)
        and isinstance(site := value_of(func_ir, statement.value.func), Site)
        and not site.wraps_call
    ]


def _split(blocks: dict[int, Any], label: int, index: int) -> None:
    """Move a block's statements from `index` onwards into a new block, to which it then jumps."""
    block, new_label = blocks[label], max(blocks) + 1
    rest = blocks[new_label] = ir.Block(block.scope, block.body[index].loc)
    rest.body = block.body[index:]
    block.body = [*block.body[:index], ir.Jump(new_label, rest.loc)]
