"""What an analysis returns, and its JSON. No torch here."""
