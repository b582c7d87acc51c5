"""The ways in: `Graph`, `@fuse`, ops called on arrays, and the command line."""
