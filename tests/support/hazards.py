"""Finds where a binary overwrites a register that an unfinished wgmma has yet to read. The result is then undefined.

A wgmma whose first operand is in registers reads them until a wait retires its group. This follows every path through
the machine code, carrying the registers that each open group reads.
"""

import re

INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/\s+(@!?U?P\w+\s+)?([\w.]+) ?(.*?) ?;")
ONLY_READ = ("ST", "LDGSTS", "RED", "BAR", "WARPSYNC", "NANOSLEEP")  # their first operand is no destination


def find_hazards(listing):
    """The offending instructions of what `cuobjdump -sass` printed."""
    code = INSTRUCTION.findall(listing)
    indices = {int(address, 16): index for index, (address, *_) in enumerate(code)}
    hazards, seen = {}, set()
    # The last group is the one that has not been committed yet.
    paths = [(0, (frozenset(),))] if "GMMA" in listing else []
    while paths:
        index, groups = state = paths.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        address, guard, name, text = code[index]
        operands = text.split(", ")
        if "GMMA" in name:
            groups = (*groups[:-1], groups[-1] | _registers(operands[1], 4))
            groups = _merge_oldest((*groups, frozenset())) if "gsb0" in operands else groups
        elif name.startswith("WARPGROUP.DEPBAR") and not guard:
            groups = groups[-1 - int(operands[1], 16) :]
        elif _written(name, operands) & frozenset().union(*groups):
            hazards[address] = f"{name} {text}"
        if name.startswith("BRA"):
            paths.append((indices[int(re.findall(r"0x([0-9a-f]+)", text)[-1], 16)], groups))
        always_leaves = name in ("BRA", "EXIT") and not guard and len(operands) == 1
        if not always_leaves:
            paths.append((index + 1, groups))
    return list(hazards.values())


def _merge_oldest(groups):
    """So that a loop which never waits has finitely many states."""
    return (groups[0] | groups[1], *groups[2:]) if len(groups) > 8 else groups


def _written(name, operands):
    if name.startswith(ONLY_READ):
        return frozenset()
    parts = set(name.split("."))
    count = 2 if parts & {"64", "WIDE", "2"} or name == "CS2R" else 4 if parts & {"128", "4"} else 1
    # These write a predicate first, and then a register.
    second = name.startswith(("SHFL", "ATOM", "LOP3")) and re.fullmatch(r"P\w", operands[0])
    return _registers(operands[bool(second)], count)


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())
