"""From the line sampler's stacks to source lines, functions and their times."""
