"""Images, their sizes and their annotations."""
