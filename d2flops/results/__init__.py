"""What each pass returns, as plain data, and reading it back from JSON. It imports no torch."""
