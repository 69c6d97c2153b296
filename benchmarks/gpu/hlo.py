"""Counts taken from the text of an optimized HLO module."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

NO_KERNEL_OPCODES = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple"}
ARRAY_TYPE = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(,.*)?")
NAME = re.compile(r"%([\w.\-]+)")


class ArrayType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    byte_count: int


class Instruction(NamedTuple):
    opcode: str
    outputs: list[ArrayType]
    operand_text: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return NAME.findall(self.operand_text)


Computation = dict[str, Instruction]
Module = dict[str, Computation]


def parse_module(text: str) -> Module:
    """Returns the computations by name. The entry computation is named "ENTRY"."""
    module: Module = {}
    for line in text.splitlines():
        if header := re.match(r"ENTRY|%[\w.\-]+", line):
            computation = module[header[0].removeprefix("%")] = {}
        elif match := INSTRUCTION.fullmatch(line):
            name, types, opcode, operand_text, attributes = match.groups("")
            computation[name] = Instruction(opcode, _parse_types(types), operand_text, attributes)
    return module


def get_kernels(module: Module) -> list[Instruction]:
    """Returns the kernel launches of the entry computation. A loop or a branch counts as one."""
    return [x for x in module["ENTRY"].values() if x.opcode not in NO_KERNEL_OPCODES]


def count_accessed_bytes(module: Module, kernel: Instruction) -> int:
    """Sums the sizes of the operands and outputs of `kernel`."""
    operands = (module["ENTRY"][name] for name in set(kernel.operands))
    return sum(array.byte_count for x in (kernel, *operands) for array in x.outputs)


def count_bytes_moved(module: Module) -> int | None:
    """Sums the bytes that all kernels access. Returns None if the module has control flow."""
    kernels = get_kernels(module)
    if any(kernel.opcode in ("while", "conditional") for kernel in kernels):
        return None
    return sum(count_accessed_bytes(module, kernel) for kernel in kernels)


def count_merged_leaves(module: Module, leaf_count: int) -> int:
    """Returns the largest number of leaves whose parameter or gradient one fusion reads.

    The module's first `leaf_count` arguments must be the parameters, and its last the gradients.
    """
    entry = module["ENTRY"]
    argument_count = sum(x.opcode == "parameter" for x in entry.values())
    leaf_by_argument = {i: i for i in range(leaf_count)}
    leaf_by_argument |= {argument_count - leaf_count + i: i for i in range(leaf_count)}

    def find_leaf(name: str) -> int | None:
        source = entry[name]
        if source.opcode in ("bitcast", "copy"):
            return find_leaf(source.operands[0])
        is_argument = source.opcode == "parameter"
        return leaf_by_argument.get(int(source.operand_text)) if is_argument else None

    fusions = (kernel for kernel in get_kernels(module) if kernel.opcode == "fusion")
    return max((len(set(map(find_leaf, x.operands)) - {None}) for x in fusions), default=0)


def count_matmul_flops(module: Module, name: str = "ENTRY") -> collections.Counter[str]:
    """Returns the FLOPs of matrix products by operand dtype, summed over loops and branches."""
    computation, flops = module[name], collections.Counter[str]()
    for instruction in computation.values():
        axes = re.search(
            r'lhs_contracting_dim(?:s=\{|ensions":\[)([^\]}]*)', instruction.attributes
        )
        if axes:
            left = computation[instruction.operands[0]].outputs[0]
            depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes[1]))
            flops[left.dtype] += 2 * depth * math.prod(instruction.outputs[0].shape)
        for callee in _find_callees(instruction):
            if callee_flops := count_matmul_flops(module, callee):
                trip_count = _get_trip_count(instruction)
                flops.update({dtype: trip_count * n for dtype, n in callee_flops.items()})
    return flops


def _find_callees(instruction: Instruction) -> Iterator[str]:
    pattern = r"\b(?:calls|body|to_apply|\w+_computations?)=(\{.*?\}|%[\w.\-]+)"
    for names in re.findall(pattern, instruction.attributes):
        yield from NAME.findall(names)


def _get_trip_count(instruction: Instruction) -> int:
    if instruction.opcode != "while":
        return 1
    if match := re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes):
        return int(match[1])
    raise ValueError("Cannot count the FLOPs of a while loop that has no known_trip_count.")


def _parse_types(text: str) -> list[ArrayType]:
    arrays = []
    for dtype, bits, sizes in ARRAY_TYPE.findall(text):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        arrays.append(ArrayType(dtype, shape, int(bits or 8) * math.prod(shape) // 8))
    return arrays
