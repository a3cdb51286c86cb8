"""Reading a checkpoint file of any library, and loading it into a model."""
