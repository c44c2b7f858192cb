"""Scripts that train with transformers' Trainer, which get the whole promise."""
