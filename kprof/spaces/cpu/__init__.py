"""The patterns on the host: one compiled kernel serves both Serial and Threads."""
