"""The programs' functions, as one device runs them."""
