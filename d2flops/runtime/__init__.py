"""Running someone else's model without harming it. Both recorders stand on this."""
