"""What was measured and what it predicts: run logs, importers, models and training."""

import space as _space

if not hasattr(_space, "TILETUNE"):
    raise SystemExit(f"error: {_space.__file__} hides tiletune's package 'space'. Rename it, or run from elsewhere.")
