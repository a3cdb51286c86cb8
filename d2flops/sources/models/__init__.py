"""Models by name, each with its own way of preparing an image."""
