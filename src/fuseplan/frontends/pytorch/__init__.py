"""The `torch.compile` backend, and gradients of fused functions.

`backend` captures a model's graphs. `partition` finds the regions that `lowering` can write as our
ops, and a `region` plans itself for the tensors that it is called with, or hands the call back.
"""
