"""Lets the sampler see the source lines of numba's compiled code, without changing that code.

`tables` adds line tables to what numba compiles, and `inlining` remembers the calls that numba
inlines before LLVM sees them. `objects` registers the machine code with the sampler, `sources`
saves the source text in the trace, and `caches` keeps the separate cache of `--recompile`.
`bitcode` keeps what is needed to ask LLVM later why it did not vectorise a loop.
"""

from kprof.integrations.numba.lines import sources
from kprof.integrations.numba.lines.failures import reporting_failure
from kprof.integrations.patches import Patches


def install(patches: Patches, recompile: bool) -> None:
    """Patch numba, and register the code that it has compiled so far. This never raises.

    Call it once the sampler is on. `patches.undo()` restores numba, and the code stays registered.
    With `recompile`, functions with `cache=True` use a cache of kprof's own, which has lines.
    """
    # The imports are guarded too, since these modules import private names from numba.
    with reporting_failure():
        from kprof.integrations.numba.lines import objects

        objects.install(patches)

        from kprof.integrations.numba.lines import bitcode, caches, inlining, tables

        tables.install(patches)
        inlining.install(patches)
        caches.install(patches, recompile)
        bitcode.install(patches)
    save_sources()


def save_sources() -> None:
    """Save the source files of all the code compiled so far, for a recording that has just started.

    `install` does this itself. Call it for a recording that starts while the patches are in place.
    """
    with reporting_failure():
        sources.save_all()
