"""What a run saves: the model, the optimizers, the schedulers and other objects."""
