"""The file format: a tree of arrays and plain data."""
