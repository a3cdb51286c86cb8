"""Following the limits that a model puts on its filters, such as a top-k, through other tensors."""
