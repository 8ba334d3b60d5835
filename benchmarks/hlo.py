"""Counts the kernels of a compiled GPU program, and the bytes that they read and write."""

import collections
import math
import re
from typing import NamedTuple

import numpy as np

_HEAD = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*?)\)(.*)")
_READS_IN_PART = {"gather", "slice", "dynamic-slice"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}


class Instruction(NamedTuple):
    size: int
    kind: str
    operands: list
    attributes: str

    def named(self, attribute):
        """The computations that an attribute refers to."""
        found = re.search(rf"\b{attribute}=(\{{.*?\}}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []


def parse(text):
    """Each computation's instructions by name. The entry is listed last."""
    computations, entry = {}, re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1]
    for line in text.splitlines():
        if head := _HEAD.match(line):
            current = computations[head[1]] = {}
        elif match := _INSTRUCTION.match(line):
            name, types, kind, operands, attributes = match.groups()
            size = sum(
                max(1, int(bits or 8) // 8) * math.prod(map(int, re.findall(r"\d+", shape)))
                for bits, shape in re.findall(r"[a-z]+(\d*)\[(.*?)\]", types)
            )
            current[name] = Instruction(size, kind, re.findall(r"%([\w.-]+)", operands), attributes)
    computations[entry] = computations.pop(entry)
    return computations


def total(text, runs):
    """Kernels, bytes and questions to the host in one call.

    `runs` says how often each branch or loop body ran, by the label in its name and its position.
    """
    computations, by_label = parse(text), collections.defaultdict(list)

    def cost(name):
        body, found = computations[name], np.zeros(3)
        for x in body.values():
            if x.kind == "fusion":
                found += 1, _fusion_bytes(computations[x.named("calls")[0]]), 0
            elif x.kind in ("copy", "sort", "custom-call") and "AllocateBuffer" not in x.attributes:
                found += 1, x.size + sum(body[operand].size for operand in x.operands), 0
            elif x.kind == "call":
                found += cost(*x.named("to_apply"))
            elif trips := re.search(r'known_trip_count":\{"n":"(\d+)', x.attributes):
                found += int(trips[1]) * cost(*x.named("body"))
            elif x.kind in ("while", "conditional"):
                label = re.findall(r"site\d+", x.attributes)[-1]
                names = "body", "branch_computations", "false_computation", "true_computation"
                again = sum(map(cost, x.named("condition")), np.array([0, 0, x.kind == "while"]))
                found += again + np.array([0, 0, x.kind != "while"])
                for position, inner in enumerate(c for name in names for c in x.named(name)):
                    by_label[label, position].append(cost(inner) + again)
        return found

    always = cost(list(computations)[-1])
    return always + sum(runs[key] * np.mean(costs, 0) for key, costs in by_label.items())


def _fusion_bytes(body):
    def read(name):
        """A gather or a slice reads only what it returns, and an update nothing of its target."""
        amount = 0
        for user, x in body.items():
            if name in x.operands and x.kind == "bitcast":
                amount += read(user)
            elif x.operands[:1] == [name] and x.kind in _READS_IN_PART:
                amount += x.size
            elif name in x.operands and not (x.operands[0] == name and x.kind in _UPDATE_OPERAND):
                amount = math.inf
        return min(amount, body[name].size)

    root = list(body.values())[-1]
    written = (
        body[root.operands[_UPDATE_OPERAND[root.kind]]] if root.kind in _UPDATE_OPERAND else root
    )
    return written.size + sum(read(name) for name, x in body.items() if x.kind == "parameter")
