"""The dispatch recorder: runs a model once and lists what it did."""
