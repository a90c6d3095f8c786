"""Projects the whole server's throughput: the real scheduler and packing, under a virtual clock."""
