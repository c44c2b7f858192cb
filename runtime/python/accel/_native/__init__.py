"""libaccel, as Python sees it."""
