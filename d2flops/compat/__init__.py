"""Drop-in replacements for other counters, over the same recorder and formulas."""
