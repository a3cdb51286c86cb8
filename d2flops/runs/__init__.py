"""Whole runs, as the Python API and the commands both make them: from settings to a report."""
