"""How the SparseCores split the summing of the experts' rows."""

from vllm_ironwood.specs import LANES, Chip

SUBCORE_LANES = 16  # words in a subcore's vector register
PAIR = 2  # tokens whose bfloat16 values share a word
TILE_TOKENS = 16  # rows in a tile of a bfloat16 array


def subcores_for(chip: Chip, *, tokens: int, top_k: int, hidden: int) -> int:
    """How many subcores of each SparseCore get tokens, or 0 if the kernel cannot take these shapes."""
    if (
        not chip.sparse_cores
        or tokens % TILE_TOKENS
        or hidden % (2 * LANES * chip.sparse_cores)
        or top_k >= SUBCORE_LANES
    ):
        return 0
    subcores = max(count for count in range(1, chip.subcores + 1) if tokens // TILE_TOKENS % count == 0)
    row_bytes = 2 * hidden // chip.sparse_cores
    vmem_bytes = 4 * SUBCORE_LANES * tokens // subcores + (2 * PAIR * top_k + TILE_TOKENS) * row_bytes
    return subcores if vmem_bytes < chip.subcore_vmem_bytes else 0
