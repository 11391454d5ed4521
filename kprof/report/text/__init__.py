"""The reports that are printed in a terminal."""
