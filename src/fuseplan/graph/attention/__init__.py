"""Attention as a primitive: its nodes, its mods, its decomposition and its gradients."""
