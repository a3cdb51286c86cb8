"""`hf:REPO_OR_FOLDER`, and the models of transformers that a user built."""

from d2flops.families.transformers.family import Transformers

FAMILY = Transformers()
