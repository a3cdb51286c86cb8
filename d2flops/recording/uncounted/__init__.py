"""Finding work that has no formula or that bypasses torch, so that it is never counted as 0."""
