"""A trace's directory: claiming it, sharing it between ranks, and staging files on each host."""
