"""Graphs: ops with their shape rules and references, and the tensors that connect them.

A user's call (`calls`) adds one or more primitive nodes (`node`). Fusion and the reference
read the nodes; the stored form and the names in reports come from the calls.
"""
