"""One algorithm a file: its rule, and the factories that users call."""
