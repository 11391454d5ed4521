"""Building the summary from the totals."""
