"""From a trace's columns to its summary, in one streaming pass. It prints nothing."""
