"""From a `Document` to text, CSV, Markdown, LaTeX or HTML."""
