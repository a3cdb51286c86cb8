"""All that d2flops knows about each library of models, and the names that a plug-in builds on."""

from d2flops.anatomy import Anatomy
from d2flops.families.family import BuildOptions, Family
from d2flops.families.recipes import Recipe
from d2flops.families.subject import Subject
from d2flops.results.method import Weights

__all__ = ["Anatomy", "BuildOptions", "Family", "Recipe", "Subject", "Weights"]
