"""Prints the scalars that TensorBoard's own reader finds in the folder "run", as JSON."""

import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

events = EventAccumulator("run/tensorboard").Reload()
tags = events.Tags()["scalars"]
print(json.dumps({tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags}))
