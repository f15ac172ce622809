"""From a network to a kernel matrix: the tile loop, the tile evaluators, and stores on disk."""
