"""Stage 2: XGBoost."""
