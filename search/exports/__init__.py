"""Schedules in forms that need no tiletune at run time."""
