"""Scripts with a training loop of their own on Accelerate, which get its faults mended."""
