"""Whether training fits in a GPU's memory. It runs the memory pass at several batch sizes."""
