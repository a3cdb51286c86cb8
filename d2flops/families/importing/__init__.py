"""Importing the user's own code, with stubs for the extensions that are not built."""
