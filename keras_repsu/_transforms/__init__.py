"""Finding activations in a model, and rebuilding it with learnable ones."""
