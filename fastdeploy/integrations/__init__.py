"""The ops inside other libraries. Each module imports its own library."""
