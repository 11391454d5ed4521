"""A summary or a trace as text, JSON or CSV. It computes nothing."""
