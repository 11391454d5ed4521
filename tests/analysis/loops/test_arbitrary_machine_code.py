"""A trace's machine code is untrusted, so the analysis must accept any instructions."""

import random

import pytest

from kprof.analysis.loops import obstacles
from kprof.analysis.loops.control_flow import ControlFlow
from kprof.analysis.loops.cost import SampledIteration
from kprof.analysis.loops.data_flow import Iteration
from kprof.analysis.loops.instructions import disassemble

PREFIXES = (b"", b"", b"\x48", b"\x0f", b"\x48\x0f", b"\xf2\x0f", b"\xc5", b"\xc4\xe2", b"\x62\xf1")


def random_loop(generator):
    """Return valid instructions, of which the last jumps back to the first."""
    code = b""
    while len(code) < 100:
        candidate = generator.choice(PREFIXES) + generator.randbytes(generator.randint(1, 5))
        if (decoded := disassemble(candidate, 0)) and all(each.falls_through for each in decoded):
            code += candidate
    return disassemble(code + bytes([0x75, -(len(code) + 2) % 256]), 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_loop_of_random_instructions_gets_an_estimate_in_range(seed):
    generator = random.Random(seed)
    for _ in range(10):
        loops = ControlFlow(random_loop(generator)).loops
        assert loops
        for loop in (each for each in loops if not each.children):
            iteration = Iteration(loop, ["rsp"])
            samples = {each.offset: generator.randrange(3) for each in loop.instructions}
            sampled = SampledIteration(loop, iteration, samples)
            assert 0 <= sampled.vector_gain() < 1 and 0 <= sampled.memory_share() <= 1
            assert obstacles.vector_bytes(loop) in (0, 16, 32, 64)
            found = obstacles.find_obstacles(loop, iteration)
            assert {each.instruction for each in found} <= set(loop.instructions)
