"""Engines turn problems into steps. `contract` says how; `cpu`, `cuda` and `vendor` are families.

The other modules hold what families share: `programs` expands scalar programs, `implicit_gemm`
states any contraction as a matmul, and `windows` is the common part of the window engines.
"""
