"""Disassembling x86-64 code, and what each instruction reads, writes and computes."""

import functools
import re
from typing import NamedTuple

FLAGS = "flags"

_SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "xmmword": 16, "ymmword": 32, "zmmword": 64}
_VECTOR_SIZES = {"xmm": 16, "ymm": 32, "zmm": 64}
_MEMORY = re.compile(r"(?:(\w+) ptr )?(?:\w+:)?\[(.*)\]")
_NUMBER = re.compile(r"-?(?:0x[0-9a-f]+|[0-9]+)")
_MASK = re.compile(r"\{(k[1-7])\}")
_DECORATION = re.compile(r" ?\{[^}]*\}")
_GENERAL_REGISTER = re.compile(r"(r[0-9]+)[dwb]?|[re]?([abcd])[xlh]|[re]?(si|di|bp|sp)l?")

_FLOAT_ARITHMETIC = re.compile(
    r"v?(add|sub|mul|div|sqrt|min|max|cmp|u?comi|round|rndscale|rcp|rsqrt|fn?m(?:add|sub))"
    r"\w*?([sp])([sd])"
)
_PACKED_INTEGER_ARITHMETIC = re.compile(r"v?p(add|sub|mul|madd|min|max|cmp|abs|avg|s[lr][la]|sad)")
_WRITES_NO_OPERAND = re.compile(
    r"cmp$|test|bt$|v?u?comis|v?ptest|vtestp|k(or)?test|push|call|j|nop"
)
# Instructions of two operands that overwrite the first without reading it.
_OVERWRITES = re.compile(
    r"mov(?![hl]p)|lea|cvt|set|pop|sqrt|round|pmov|pshuf[dlh]|pextr|[lt]zcnt|bs[fr]|k"
)
_SETS_FLAGS = re.compile(
    r"(cmp|test|bt|add|adc|sub|sbb|and|andn|or|xor|inc|dec|neg|sh[lr]|sar|v?u?comis.|v?ptest"
    r"|vtestp.|k(or)?test.)$"
)
_READS_FLAGS = re.compile(r"j(?!mp)|cmov|set|adc|sbb")
_ZEROES = re.compile(r"v?p?xor|sub$")  # given the same register twice


class Memory(NamedTuple):
    """A memory operand."""

    #: The address: each register with its factor, and under "" the displacement.
    terms: tuple[tuple[str, int], ...]
    size: int  # in bytes; 0 if it is only an address


#: A register by the name of its widest form ("v3" for a vector register), a constant, or memory.
Operand = str | int | Memory


class Effects(NamedTuple):
    """The operands that an instruction reads and writes, implicit ones included."""

    reads: tuple[Operand, ...]
    writes: tuple[Operand, ...]


class Instruction(NamedTuple):
    """One instruction, in Intel's syntax."""

    offset: int
    size: int
    mnemonic: str
    operands: str

    @property
    def is_jump(self) -> bool:
        return self.mnemonic.startswith("j")

    @property
    def falls_through(self) -> bool:
        """Whether the instruction after it can run next."""
        return self.mnemonic not in ("jmp", "ret", "ud2", "int3")

    @property
    def jump_target(self) -> int | None:
        is_direct = self.is_jump and _NUMBER.fullmatch(self.operands)
        return int(self.operands, 0) if is_direct else None

    @property
    def float_operation(self) -> str | None:
        """Its floating-point arithmetic, such as "add" or "fmadd", whether scalar or packed."""
        match = _FLOAT_ARITHMETIC.fullmatch(self.mnemonic)
        return match[1] if match else None

    @property
    def is_scalar_arithmetic(self) -> bool:
        """Whether it computes with one floating-point number."""
        match = _FLOAT_ARITHMETIC.fullmatch(self.mnemonic)
        return match is not None and match[2] == "s"

    @property
    def is_packed_arithmetic(self) -> bool:
        """Whether it computes with several numbers at once.

        Moves and bitwise operations do not count, since scalar code uses their packed forms too.
        """
        match = _FLOAT_ARITHMETIC.fullmatch(self.mnemonic)
        return match[2] == "p" if match else bool(_PACKED_INTEGER_ARITHMETIC.match(self.mnemonic))

    @property
    def vector_bytes(self) -> int:
        """The size of its widest vector register, or 0."""
        return max((n for name, n in _VECTOR_SIZES.items() if name in self.operands), default=0)

    @property
    def effects(self) -> Effects:
        return _effects(self.mnemonic, self.operands)


def disassemble(code: bytes, offset: int) -> list[Instruction]:
    """Return the instructions of `code`, which is at `offset`, or [] if any is unknown."""
    import capstone  # type: ignore[import-untyped]

    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    instructions = list(map(Instruction._make, decoder.disasm_lite(code, offset)))
    return instructions if sum(each.size for each in instructions) == len(code) else []


@functools.lru_cache(maxsize=1 << 12)
def _effects(mnemonic: str, text: str) -> Effects:
    operands = [_operand(part) for part in _DECORATION.sub("", text).split(", ") if part]
    reads, writes = operands[1:], operands[:1]
    if _WRITES_NO_OPERAND.match(mnemonic):
        reads, writes = ([] if mnemonic == "nop" else operands), []
    elif mnemonic in ("div", "idiv"):
        reads, writes = [*operands, "rax", "rdx"], ["rax", "rdx"]
    elif mnemonic in ("mul", "imul") and len(operands) == 1:
        reads, writes = [*operands, "rax"], ["rax", "rdx"]
    elif mnemonic == "mulx":
        reads, writes = [*operands[2:], "rdx"], operands[:2]
    elif mnemonic in ("cqo", "cdq"):
        reads, writes = ["rax"], ["rdx"]
    elif _ZEROES.match(mnemonic) and len(set(operands[-2:])) == 1:
        reads = [0]
    elif re.match(r"vcvt\w+2s[sd]|v(sqrt|round|rndscale)s[sd]", mnemonic):
        reads = operands[2:]  # the second operand only supplies the unused upper elements
    elif _reads_destination(mnemonic, text, len(operands)):
        reads = operands
    reads = [*reads, *_MASK.findall(text), *([FLAGS] if _READS_FLAGS.match(mnemonic) else [])]
    return Effects(tuple(reads), (*writes, *([FLAGS] if _SETS_FLAGS.match(mnemonic) else [])))


def _reads_destination(mnemonic: str, text: str, operand_count: int) -> bool:
    if mnemonic.startswith("v"):
        is_merged = _MASK.search(text) and "{z}" not in text and "]" not in text.split(",")[0]
        return bool(is_merged or mnemonic.startswith(("vfm", "vfnm", "vpternlog")))
    if operand_count == 3 and mnemonic in ("imul", "andn", "shlx", "shrx", "sarx", "rorx", "bzhi"):
        return False
    return not _OVERWRITES.match(mnemonic)


def _operand(text: str) -> Operand:
    if _NUMBER.fullmatch(text):
        return int(text, 0)
    if not (memory := _MEMORY.fullmatch(text)):
        return _register(text)
    terms = []
    for term in memory[2].replace(" - ", " + -").split(" + "):
        name, _, factor = term.partition("*")
        is_number = _NUMBER.fullmatch(term)
        terms.append(("", int(term, 0)) if is_number else (_register(name), int(factor or 1)))
    return Memory(tuple(terms), _SIZES.get(memory[1], 0))


def _register(name: str) -> str:
    if name[:3] in _VECTOR_SIZES:
        return f"v{name[3:]}"
    if not (match := _GENERAL_REGISTER.fullmatch(name)):
        return name
    return match[1] or (f"r{match[2]}x" if match[2] else f"r{match[3]}")
