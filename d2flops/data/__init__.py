"""From a path or a name to images, their sizes and their objects. One file for each format."""
