"""From a result to text, JSON, CSV, Markdown, LaTeX or HTML. It imports no torch.

`tables/` makes a `Document` of the result, and `writers/` puts that into a format. `formats.py`
joins the two. Every sentence of the core's own is made here, from data.
"""
