"""The runtime: reads arrays, compiles and loads kernels, and launches steps. It knows no graph."""
