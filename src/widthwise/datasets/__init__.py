"""Reading users' files and named data sets into arrays. `loading` is the entry point."""
