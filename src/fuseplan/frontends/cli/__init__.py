"""The `fuseplan` command: `flags` reads it, `problems` builds a graph, and `report` runs it."""
