"""The memory pass: the peak of live tensor bytes, and the modules that hold them."""
