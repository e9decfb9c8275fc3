"""Reads the text of an optimized HLO module."""

import dataclasses
import math
import re

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%([\w.-]+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, |$)(.*)")
_NAME = re.compile(r"%([\w.-]+)")
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}


@dataclasses.dataclass(eq=False, repr=False)
class Op:
    opcode: str
    results: list[tuple[str, tuple[int, ...]]]  # Each one's dtype and shape.
    operands: list["Op"]
    calls: list[list["Op"]]  # A computation is its instructions in order, with the root last.
    text: str  # The attributes.

    @property
    def target(self):
        return "".join(re.findall(r'custom_call_target="([^"]+)"', self.text)).lower()

    @property
    def is_launch(self):
        return self.opcode not in _NO_LAUNCH and not self.opcode.endswith("-done")

    @property
    def waits(self):
        """Whether the device waits for the host to read a predicate."""
        return self.opcode == "conditional" or (self.opcode == "while" and self.trips is None)

    @property
    def is_atomic(self):
        """Whether it is a scatter of floats whose rows may collide."""
        is_float = re.fullmatch(r"b?f\d+", self.results[0][0]) if self.results else False
        return self.opcode == "scatter" and is_float and "unique_indices=true" not in self.text

    @property
    def size(self):
        return math.prod(self.results[0][1])

    @property
    def width(self):
        return _width(self.results[0][0])

    @property
    def bytes(self):
        results = self.results[:1] if "cublas" in self.target else self.results  # No workspace.
        return sum(_width(dtype) * math.prod(shape) for dtype, shape in results)

    @property
    def contracted(self):
        """The inner dimension of a matrix product, and otherwise 0."""
        axes = re.search(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^]}]*)', self.text)
        if not axes:
            return 0
        return math.prod(
            self.operands[0].results[0][1][int(i)] for i in re.findall(r"\d+", axes[1])
        )

    @property
    def body(self):
        return self.calls[-1]

    @property
    def trips(self):
        """Of a loop, or None if they are data."""
        found = re.search(r"known_trip_count\W+n\W+(\d+)", self.text)
        return found and int(found[1])


def _width(dtype):
    return int(re.sub(r"\D", "", dtype) or 8) // 8


def parse(text):
    """The entry computation."""
    computations = {}
    for is_entry, name, lines in _COMPUTATION.findall(text):  # A callee comes before its callers.
        ops = {}
        for line in lines.splitlines():
            key, types, opcode, operands, rest = _INSTRUCTION.search(line).groups()
            shapes = re.findall(r"(\w+)\[([\d,]*)\]", types)
            ops[key] = Op(
                opcode,
                [(dtype, tuple(map(int, re.findall(r"\d+", dims)))) for dtype, dims in shapes],
                [ops[x] for x in _NAME.findall(operands)],
                [computations[x] for x in _NAME.findall(rest) if x in computations],
                rest,
            )
        computations[name] = list(ops.values())
        if is_entry:
            return computations[name]
    raise ValueError("The module has no entry computation.")


def walk(computation):
    """Its instructions, and those of all that it calls."""
    for op in computation:
        yield op
        for callee in op.calls:
            yield from walk(callee)
