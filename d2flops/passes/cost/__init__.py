"""The cost pass: MACs, FLOPs, activations and parameters, by module, part and operator."""
