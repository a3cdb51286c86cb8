"""Reading datasets: their images, sizes and annotations. `formats.py` chooses the reader."""
