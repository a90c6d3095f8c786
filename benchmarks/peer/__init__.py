"""tokamax's kernels on the work of our cases. `rivals` gives one case for each setting that is worth trying."""

LONGEST_DECODE = 6  # a token and five drafts; a longer sequence is a prefill
