"""Reading a trace: from its files to NumPy columns and event objects."""
