"""Capacity mode: no arithmetic on the pixels, and every filter keeps all that it may."""
