"""A script that optimises LLVM bitcode as numba does, so that the vectoriser prints its remarks.

Usage: python -P -S optimiser.py FOLDER_OF_LLVMLITE

Standard input has a pickled list of `(cpu, features, bitcode)`. Standard error gets each module's
remarks, and then END_OF_MODULE. This is a process of its own because LLVM's options for remarks
apply to the whole process, and because LLVM may crash on damaged input. To start fast, it imports
neither kprof nor numba.
"""

import os
import pickle
import resource
import sys

END_OF_MODULE = b"\n\0end of module\0\n"
_LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: 20, resource.RLIMIT_AS: 4 << 30}


def _optimise(cpu: str, features: str, bitcode: bytes) -> None:
    """Run the two rounds of passes of numba's `CPUCodeLibrary._optimize_final_module`."""
    import llvmlite.binding as llvm

    module = llvm.parse_bitcode(bitcode)
    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        cpu=cpu, features=features, opt=3, reloc="static", jit=True
    )
    for level in (0, 3):
        options = llvm.create_pipeline_tuning_options(speed_level=level)
        options.loop_vectorization, options.slp_vectorization = bool(level), False
        builder = llvm.create_pass_builder(machine, options)
        passes = builder.getModulePassManager()
        if not level:
            passes.add_loop_rotate_pass()
            passes.add_instruction_combine_pass()
            passes.add_jump_threading_pass()
        passes.add_refprune_pass()
        passes.run(module, builder)


def _main(llvmlite_folder: str) -> None:
    for kind, limit in _LIMITS.items():
        current, _ = resource.getrlimit(kind)
        if current == resource.RLIM_INFINITY or current > limit:
            resource.setrlimit(kind, (limit, limit))
    sys.path.append(llvmlite_folder)
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for option in ("-pass-remarks-missed", "-pass-remarks-analysis"):
        llvm.set_option("kprof", f"{option}=loop-vectorize")
    for module in pickle.load(sys.stdin.buffer):
        _optimise(*module)
        os.write(2, END_OF_MODULE)
    os._exit(0)  # to free LLVM's objects would only take time


if __name__ == "__main__":
    _main(*sys.argv[1:])
