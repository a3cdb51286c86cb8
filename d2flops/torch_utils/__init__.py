"""Helpers over torch that know nothing of counting: devices, operators and its private APIs."""
