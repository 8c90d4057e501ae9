"""Chooses what runs for a call, runs it, and keeps the reasons."""
