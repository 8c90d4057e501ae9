"""Finding schedules: strategies, the compile pool, runners, the tuning loop and the commands."""

import costmodel as _costmodel  # noqa: F401  (it reports a user's file that hides one of our packages)
