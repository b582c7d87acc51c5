"""Fused functions under JAX's transforms. `primitive` has the rules; `lowering`, the FFI call."""
