"""Infrastructure: validation, files, resource limits, compilation, parallel maps and progress."""
