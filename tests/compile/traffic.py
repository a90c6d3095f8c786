"""The HBM bytes, matrix work and link bytes of one of XLA's operations; and the link bytes of our collectives."""

import math
from collections import Counter
from collections.abc import Iterator

from tests.compile.hlo_arrays import Array, results_of
from vllm_ironwood.compilation.hlo import Operation
from vllm_ironwood.costs.collectives import least_link_bytes
from vllm_ironwood.kernels.all_reduce.pallas import Butterfly
from vllm_ironwood.kernels.reduce_scatter.tree import Tree

NAMES_AN_ARRAY = ("parameter", "get-tuple-element", "tuple", "bitcast", "constant", "opt-barrier", "custom-call")
RUNS_OTHERS = ("while", "conditional", "call")
READS_A_PART = ("dynamic-slice", "slice", "gather")
CHANGES_IN_PLACE = ("dynamic-update-slice", "scatter")
REARRANGES = ("copy", "copy-start", "slice-start", "transpose", "convert", "reshape", "slice", "pad", "concatenate")


def hbm_bytes(operation: Operation) -> int:
    """What XLA keeps in VMEM costs nothing. The work of a call to the SparseCores is in the operations that it runs."""
    if operation.opcode == "copy-start":
        return sum(_in_hbm(array) for array in results_of(operation)[:2])
    if operation.opcode == "slice-start":
        source, destination = results_of(operation)[:2]
        return destination.nbytes * (source.in_hbm + destination.in_hbm)
    if operation.opcode in NAMES_AN_ARRAY + RUNS_OTHERS or operation.opcode.endswith(("-start", "-update", "-done")):
        return 0
    read = sum(
        _elements_read(operation, index) * array.bits // 8
        for index, operand in enumerate(operation.operands)
        for array in results_of(operand)[:1]
        if array.in_hbm
    )
    in_place = [inner for inner in _inside(operation) if inner.opcode in CHANGES_IN_PLACE]
    written = _updates(in_place[-1]) if in_place else results_of(operation)
    return read + (sum(array.nbytes for array in written if array.in_hbm) if results_of(operation)[0].in_hbm else 0)


def flops(operation: Operation) -> float:
    """XLA calls a matmul a convolution. For m x k times k x n, the three sizes multiply to (m k n) squared."""
    products = (inner for inner in _inside(operation) if inner.opcode == "convolution")
    return sum(
        2 * math.sqrt(math.prod(results_of(op)[0].size for op in (inner, *inner.operands))) for inner in products
    )


def link_bytes(operation: Operation, *, devices: int) -> int:
    """The least that the busiest link can carry for it. XLA does not say how it routes."""
    if not operation.collective:
        return 0
    whole = sum(array.nbytes for array in results_of(operation))
    shard = whole if operation.collective == "reduce-scatter" else whole // devices
    return least_link_bytes(devices, shard) * (2 if operation.collective == "all-reduce" else 1)


def only_rearranges(operation: Operation) -> bool:
    """Whether it is a copy, a transpose or a conversion."""
    return all(inner.opcode in (*REARRANGES, *NAMES_AN_ARRAY, "fusion") for inner in _inside(operation))


def _inside(operation: Operation) -> Iterator[Operation]:
    yield operation
    if operation.opcode == "fusion":
        for inner in operation.callees[0]:
            yield from _inside(inner)


def _in_hbm(array: Array) -> int:
    return array.nbytes if array.in_hbm else 0


def _updates(operation: Operation) -> tuple[Array, ...]:
    return results_of(operation.operands[2 if operation.opcode == "scatter" else 1])


def _elements_read(operation: Operation, index: int) -> int:
    """Of the operand at `index`."""
    whole = results_of(operation.operands[index])[0].size
    if index == 0 and operation.opcode in READS_A_PART + CHANGES_IN_PLACE:
        return results_of(operation)[0].size if operation.opcode in READS_A_PART else 0
    if operation.opcode == "fusion":
        (body,) = operation.callees
        parameter = next(inner for inner in body if inner.opcode == "parameter" and inner.argument == str(index))
        return min(whole, _elements_used(parameter, body))
    return whole


def _elements_used(value: Operation, body: list[Operation]) -> int:
    if value is body[-1]:
        return results_of(value)[0].size
    return sum(
        _elements_used(user, body) if _passes_on(user) else _elements_read(user, index)
        for user in body
        for index, operand in enumerate(user.operands)
        if operand is value
    )


def _passes_on(operation: Operation) -> bool:
    """Within a fusion, a change of layout is made only for the elements that are used."""
    return all(inner.opcode in ("parameter", "bitcast", "copy", "fusion") for inner in _inside(operation))


def tree_link_bytes(tree: Tree, shard_bytes: int) -> Counter[tuple[int, int]]:
    """What goes from chip to chip, when each device ends with `shard_bytes`."""
    sent = Counter[tuple[int, int]]()
    for device in range(tree.devices):
        for relay in range(2, tree.devices, 2):
            sent[device // 2, tree.neighbour(device, tree.level(relay)) // 2] += shard_bytes
    return sent


def butterfly_link_bytes(butterfly: Butterfly, message_bytes: int) -> int:
    """On each link, one way: every part once, from both halves of the chip."""
    return 2 * message_bytes if butterfly.steps > 1 else 0
