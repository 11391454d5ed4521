"""The short forms in which the sampler defines stacks and the paths of functions."""

import os
from pathlib import Path

import kprof
from kprof.tracefile import layout as fmt
from support import forged_samples
from support.raw_samples import needs_sampler, read_samples


def test_the_short_forms_give_whole_stacks_and_paths():
    forged_samples.compact("trace")

    stacks = [[line for _, line in sample.frames] for sample in read_samples("trace").samples]
    assert stacks == [list(range(depth, 0, -1)) for depth in range(1, 13)]
    lines = kprof.load("trace").summary().to_dict()["lines"]
    assert {(line["file"], line["function"]) for line in lines} == {("app.py", "descend")}
    assert len(lines) == 12


@needs_sampler
def test_the_sampler_writes_a_path_once_and_new_callers_together():
    calls = "".join(f"def f{n}(): return f{n + 1}()\n" for n in range(40))
    names, file = {}, f"calls-{os.getpid()}"  # a text that is not in this file, which is saved too
    exec(compile(f"{calls}def f40(): return sum(range(100_000))", file, "exec"), names)

    def deepest():
        return [one for one in read_samples("trace").samples if one.functions[:1] == ["f40"]]

    with kprof.record("trace", lines=True):
        kprof.mark("samples are written from now on")
        while not deepest():
            for _ in range(10):
                names["f0"]()

    assert deepest()[0].functions[:41] == [f"f{n}" for n in range(40, -1, -1)]
    (path,) = Path("trace").glob("*.kpt")
    data = path.read_bytes()
    slots = [data[at : at + fmt.SLOT.size] for at in range(0, len(data), fmt.SLOT.size)]
    assert b"".join(slot[1:] for slot in slots if slot[0] == fmt.TEXT).count(file.encode()) == 1
    lengths = [int.from_bytes(slot[2:4], "little") for slot in slots if slot[0] == fmt.STACKS]
    assert max(lengths) >= 3
