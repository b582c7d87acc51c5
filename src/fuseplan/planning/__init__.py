"""Planning: asks the engines for configs, filters and ranks them, and turns a choice into a plan."""
