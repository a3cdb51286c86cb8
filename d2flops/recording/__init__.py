"""Runs a model once, and lists what it did as events (`events.py`).

Follow one convolution. `Recorder.record` (`recorder.py`) calls the model under an `OpTracker`
(`tracker.py`), a torch dispatch mode. Its `kernel` method has the executor run the operator: for
real (`executor.py`), or by shape alone (`capacity/`). `Pricing.count_kernel` (`pricing.py`) then
applies the formula in `costs/convolution.py`, and logs the cost under the running module.

`function_mode.py` catches the calls that the dispatcher hides or splits up. `taint/` follows what
was computed from the pixels, and `uncounted/`, `sizes.py` and `mergeable.py` only watch.
"""
