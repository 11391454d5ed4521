"""A trace's folder: claiming it, sharing it between ranks, and staging files on local disks.

Every profiled process imports from here, so these modules load only light parts of the standard
library.
"""
