"""Engines turn problems into steps. `contract` says how; `cpu` and `cuda` are the two families.

The other modules hold what both families need: `programs` expands scalar programs, and
`gather` states any contraction as plain address arithmetic.
"""
