"""Conversations as tokens and loss masks, by a model's own chat template."""
