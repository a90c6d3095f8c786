"""The expert kernel: how its work is tiled to fit VMEM, and the bytes that it then moves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_ironwood.costs.row_sum import subcores_for
from vllm_ironwood.specs import LANES, MIB, PACKED_ROWS, SUBLANES, Chip, largest_divisor, round_up

MAX_ROWS = 256  # of a tile's intermediate, as is the next, so that VMEM holds at least eight
MAX_WIDTH = 2048
MAX_SIDE = LANES * LANES  # of a matrix: a row of its block scales has to fit one line
DOWN_BLOCK_BYTES = 4 * MIB  # enough to hide a DMA's latency, and small enough to leave room for intermediates
OUTPUT_CHUNK_BYTES = 1 * MIB  # of sums; the code that writes a chunk is unrolled
SPILL_BYTES = 5 * MIB  # of VMEM, for the routing and for what the compiler cannot hold in registers


@dataclass(frozen=True, kw_only=True)
class ExpertShapes:
    """One layer on one device."""

    tokens: int  # of all devices together
    top_k: int
    experts: int  # of all devices together
    local_experts: int
    hidden: int
    width: int
    weight_bytes: float  # of one value, with its part of a 4-bit group's scale
    activation_bytes: int  # of one value, as the matrix unit takes it
    sum_bytes: int  # of one value of the result

    @property
    def widened_bytes(self) -> int:
        """Of a weight on its way into the matrix unit."""
        return max(math.ceil(self.weight_bytes), self.activation_bytes)

    def block_bytes(self, inputs: int, outputs: int) -> int:
        return math.ceil(inputs * outputs * self.weight_bytes)


@dataclass(frozen=True, kw_only=True)
class ExpertTiles:
    batch_tokens: int  # tokens whose sums are in VMEM together; each batch reads the weights again
    rows: int  # a tile is this many tokens of one expert
    batch_tiles: int  # the most that any routing of a batch can need
    round_tiles: int  # tiles whose intermediates are in VMEM together
    width: int  # of the intermediate, in one round
    columns: int  # of the output, in one sweep over the experts
    output_rows: int  # tokens in one DMA of the output
    down_buffers: int  # a power of two
    on_sparse_cores: bool = False  # whether the rows go to HBM, to be summed there

    @property
    def row_lanes(self) -> int:
        """The length of a vector that has one entry for each row of a tile."""
        return round_up(self.rows, LANES)


def pick_tiles(shapes: ExpertShapes, chip: Chip) -> ExpertTiles:
    """Take the form that moves fewer bytes under even routing: the SparseCores', once sums would wait in HBM."""
    _check(shapes)
    usual = tensor_core_tiles(shapes, chip)
    mean = usual.batch_tokens * shapes.top_k / shapes.experts
    counts = [math.ceil(mean)] * shapes.local_experts
    return min(usual, sparse_core_tiles(shapes, chip) or usual, key=lambda tiles: kernel_bytes(shapes, tiles, counts))


def most_batch_tokens(chip: Chip) -> int:
    """Adding to a token's sums costs the same for anything up to a whole register, so a sweep is never narrower."""
    return chip.vmem_bytes // 2 // (4 * SUBLANES * LANES)


def most_round_width(chip: Chip, *, hidden: int, widened_bytes: int) -> int:
    """A wider expert takes several rounds. Half of VMEM holds two buffers each for gate and up."""
    return min(chip.vmem_bytes // 2 // (4 * hidden * widened_bytes), MAX_WIDTH)


def micro_batch_tokens(chip: Chip, *, own_tokens: int, devices: int) -> int:
    """How many of its tokens a device sends at a time, so that one part can travel while another is computed.

    Each part reads the weights again, so that pays only once the kernel would split the batch anyway.
    """
    parts = -(-own_tokens // (most_batch_tokens(chip) // devices))
    return round_up(-(-own_tokens // parts), PACKED_ROWS)


def tensor_core_tiles(shapes: ExpertShapes, chip: Chip) -> ExpertTiles:
    """Half of VMEM goes to gate and up's buffers and then to the sums; the intermediates take what is left."""
    half = chip.vmem_bytes // 2
    batch_tokens = largest_divisor(shapes.tokens, step=PACKED_ROWS, limit=most_batch_tokens(chip))
    rows = _tile_rows(shapes, batch_tokens)
    max_width = most_round_width(chip, hidden=shapes.hidden, widened_bytes=shapes.widened_bytes)
    width = largest_divisor(shapes.width, step=LANES, limit=max_width)
    max_columns = min(half // (4 * batch_tokens), DOWN_BLOCK_BYTES // (width * shapes.widened_bytes))
    columns = largest_divisor(shapes.hidden, step=LANES, limit=max_columns)
    output_rows = largest_divisor(batch_tokens, step=PACKED_ROWS, limit=OUTPUT_CHUNK_BYTES // (4 * columns))
    down_bytes = shapes.block_bytes(width, columns)
    down_buffers = 4 if down_bytes <= MIB else 2  # a DMA's latency is longer than the work on a small block
    sums_bytes = 4 * columns * (batch_tokens + 2 * rows + 2 * output_rows) + down_buffers * down_bytes
    pairs = batch_tokens * min(shapes.top_k, shapes.local_experts)
    batch_tiles = round_up(pairs // rows + min(shapes.local_experts, pairs), SUBLANES)
    return ExpertTiles(
        batch_tokens=batch_tokens,
        rows=rows,
        batch_tiles=batch_tiles,
        round_tiles=min(batch_tiles, _tiles_that_fit(shapes, chip, rows=rows, width=width, down_bytes=sums_bytes)),
        width=width,
        columns=columns,
        output_rows=output_rows,
        down_buffers=down_buffers,
    )


def sparse_core_tiles(shapes: ExpertShapes, chip: Chip) -> ExpertTiles | None:
    """With no sums in VMEM a round holds more tiles. Rows travel in bfloat16, so float32 has no such form."""
    tiles = tensor_core_tiles(shapes, chip)
    can_sum = subcores_for(chip, tokens=shapes.tokens, top_k=shapes.top_k, hidden=shapes.hidden)
    if not can_sum or shapes.sum_bytes != 2 or tiles.width < shapes.width:
        return None
    most_columns = DOWN_BLOCK_BYTES // (tiles.width * shapes.widened_bytes)
    columns = largest_divisor(shapes.hidden, step=2 * LANES, limit=most_columns)
    down_bytes = tiles.down_buffers * shapes.block_bytes(tiles.width, columns) + (4 + 2 * 2) * tiles.rows * columns
    fit = _tiles_that_fit(shapes, chip, rows=tiles.rows, width=tiles.width, down_bytes=down_bytes)
    return replace(tiles, columns=columns, round_tiles=min(tiles.batch_tiles, fit), on_sparse_cores=True)


def kernel_bytes(shapes: ExpertShapes, tiles: ExpertTiles, counts: Sequence[int]) -> int:
    """HBM traffic for one batch, in which the device's experts have `counts` tokens. The SparseCores' is included."""
    woken = sum(count > 0 for count in counts)
    tile_count = sum(-(-count // tiles.rows) for count in counts)
    # Block scales take 0.1% more of the weights' bytes than these.
    column_scales = 4 * (2 * shapes.width + shapes.hidden) if shapes.weight_bytes <= 1 else 0
    weights = woken * (3 * shapes.block_bytes(shapes.hidden, shapes.width) + column_scales)
    gathered = (tile_count + 2) * tiles.rows * shapes.hidden * shapes.activation_bytes  # it runs two tiles ahead
    routing = 4 * tiles.batch_tokens * (2 * shapes.top_k + 1)
    sums = tiles.batch_tokens * shapes.hidden * shapes.sum_bytes
    if tiles.on_sparse_cores:
        detour = (tile_count * tiles.rows + sum(counts)) * shapes.hidden * shapes.sum_bytes
    else:
        rounds = -(-tile_count // tiles.round_tiles) * (shapes.width // tiles.width)
        detour = max(rounds - 1, 0) * 2 * 4 * tiles.batch_tokens * shapes.hidden
    return weights + gathered + routing + sums + detour


def _tiles_that_fit(shapes: ExpertShapes, chip: Chip, *, rows: int, width: int, down_bytes: int) -> int:
    """Beside the buffers of either half of a round."""
    gate_up_bytes = 4 * shapes.block_bytes(shapes.hidden, width) + 3 * rows * shapes.hidden * shapes.activation_bytes
    free_bytes = chip.vmem_bytes - SPILL_BYTES - max(gate_up_bytes, down_bytes)
    fit_vmem = free_bytes // (rows * width * shapes.activation_bytes)
    fit_smem = chip.smem_bytes // 4 // (2 * 4 * round_up(rows, LANES))  # two addresses for each row
    return min(fit_vmem, fit_smem) // SUBLANES * SUBLANES


def _check(shapes: ExpertShapes) -> None:
    if shapes.tokens % PACKED_ROWS or any(side % LANES or side > MAX_SIDE for side in (shapes.hidden, shapes.width)):
        raise ValueError(
            f"The expert kernel needs a hidden size ({shapes.hidden}) and an expert width ({shapes.width}) that are "
            f"multiples of {LANES} up to {MAX_SIDE}, and tokens ({shapes.tokens}) in multiples of {PACKED_ROWS}; "
            "use the reference of routed_experts for other shapes."
        )


def _tile_rows(shapes: ExpertShapes, tokens: int) -> int:
    """Every tile loads its expert into the matrix unit again, so one tile should hold most experts' tokens."""
    if shapes.activation_bytes == 4:
        return SUBLANES  # float32 is for checking, often in the interpreter, which pays for every padding row
    mean = tokens * shapes.top_k / shapes.experts
    most = math.ceil(mean + 1.5 * math.sqrt(mean))
    return PACKED_ROWS if most <= PACKED_ROWS else min(round_up(most, 2 * PACKED_ROWS), MAX_ROWS)
