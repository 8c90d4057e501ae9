"""What was measured and what it predicts: run logs, importers, features and training."""

import space as _space

if not hasattr(_space, "TILETUNE"):
    raise SystemExit(f"error: {_space.__file__} hides tiletune's package 'space'. Rename it, or run from elsewhere.")
