"""Running a model and leaving it, and the process, as they were. Start at model_guard.py."""
