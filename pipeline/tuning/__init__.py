"""Searches and ablations on Ray Tune."""
