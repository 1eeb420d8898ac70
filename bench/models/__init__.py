"""Whole models on the daemon's own device."""
