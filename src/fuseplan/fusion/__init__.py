"""Fusion: splits a graph into groups, each one kernel's work, and describes them to engines.

`fuser` walks the graph and places `terms` in the `groups` of a `schedule`. `work` hands each
group on as the device-free `problems` that `describe` and `contractions` build.
"""
