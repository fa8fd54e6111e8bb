"""Exploration: agents that plan on sampled models of their environment."""
