"""The pass over one trace file, and the aggregators that add up its records."""
