"""Lowering, compiling, the program cache and its reports."""
