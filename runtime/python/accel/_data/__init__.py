"""Turning the runtime's order into loaded micro-batches."""
