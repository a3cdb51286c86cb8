"""Running someone's model so that it, and the process, are left as they were found."""
