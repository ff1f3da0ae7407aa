"""Each module here lists its suites in SUITES, and imports its libraries only to measure."""
