"""Engines turn problems into steps. `contract` says how; `cpu`, `cuda` and `vendor` are families.

The other modules hold what families share: `programs` expands scalar programs, `gather` states any
contraction as plain address arithmetic, and `windows` is the common part of the window engines.
"""
