"""The live terminal viewer. It draws the snapshots that `analysis.live` computes."""
