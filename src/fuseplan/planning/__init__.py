"""Planning: asks the engines for configs, filters and ranks them, and makes a plan of a choice."""
