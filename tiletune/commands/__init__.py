"""The commands that belong to no lower package."""
