"""The mesh, the collectives inside an attention rank, and trees of sharded arrays."""
