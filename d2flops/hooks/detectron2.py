"""`CostHook`, which logs the model's cost from inside a detectron2 trainer."""

import logging
from collections.abc import Iterable
from itertools import islice
from typing import Any

from d2flops.api import analyze_dataset, diagnose_parameters
from d2flops.errors import require
from d2flops.families.detectron2.zoo import INSTALL
from d2flops.guard.randomness import same_randomness_after
from d2flops.hooks._log import log_failure
from d2flops.results.method import Mode

require("detectron2", "d2flops.hooks.detectron2", INSTALL)

from detectron2.engine import HookBase  # noqa: E402
from detectron2.utils import comm  # noqa: E402

__all__ = ["CostHook"]

# A child of detectron2's logger, so that its messages reach the training log.
_logger = logging.getLogger("detectron2.d2flops")


class CostHook(HookBase):
    """Before training, writes the model's mean cost over `samples` to the `EventStorage`.

    `samples` is a test loader, or any iterable of the model's inputs. The default mode is
    capacity, which counts every proposal and detection that the config allows: the heads are
    not trained yet, so the number that they really keep means little.

    If `diagnose` holds training batches, the hook also logs the parameters that would not train.
    Do not take them from the trainer's own iterator, which would then skip them. At most
    `num_inputs` samples and as many batches are read. A failure is logged, and training goes on.
    """

    def __init__(
        self,
        samples: Iterable[Any],
        *,
        num_inputs: int | None = 100,
        mode: Mode = "capacity",
        diagnose: Iterable[Any] | None = None,
    ) -> None:
        self._samples, self._num_inputs, self._mode = samples, num_inputs, mode
        self._batches = diagnose

    def before_train(self) -> None:
        if not comm.is_main_process():
            return
        for step in (self._count, self._diagnose):
            try:
                scalars = step()
            except Exception as error:
                log_failure(_logger, "d2flops could not analyze the model", error)
            else:
                self.trainer.storage.put_scalars(smoothing_hint=False, **scalars)

    def _count(self) -> dict[str, float]:
        model = self.trainer.model
        report = analyze_dataset(model, self._samples, num_inputs=self._num_inputs, mode=self._mode)
        _logger.info("Model cost:\n%s", report)
        return {
            "cost/gmacs": report.macs.mean / 1e9,
            "cost/fvcore_gflops": report.total("fvcore").mean / 1e9,
            "cost/million_activations": report.activations.mean / 1e6,
            "cost/million_parameters": report.parameters / 1e6,
        }

    def _diagnose(self) -> dict[str, float]:
        if self._batches is None:
            return {}
        with same_randomness_after():  # a loader draws a seed when it starts
            batches = islice(self._batches, self._num_inputs)
            diagnosis = diagnose_parameters(self.trainer.model, batches)
        _logger.log(logging.WARNING if diagnosis.breaks_ddp else logging.INFO, "%s", diagnosis)
        return {"cost/parameters_breaking_ddp": len(diagnosis.breaks_ddp)}
