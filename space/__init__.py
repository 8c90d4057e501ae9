"""What a schedule is: knobs, workloads, devices, the Operator protocol and the schedule file."""

TILETUNE = True  # tells this package from a user's own space.py
