"""Compiles LLVM IR for the CPU and runs it on a pool of native threads."""
