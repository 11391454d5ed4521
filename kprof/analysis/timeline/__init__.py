"""Individual spans with their times, for the exports and the HTML timeline."""
