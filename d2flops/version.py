"""In a file of its own, so that no module of the package has to import the package."""

__version__ = "0.1.0"
