"""The models for masks that take more than a whole image: points, a task, or crops."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from d2flops.data.dataset import Size
from d2flops.data.targets import Targets
from d2flops.families.transformers.subject import TransformersSubject
from d2flops.families.transformers.text_models import TextSubject
from d2flops.results.cost_data import ReportData
from d2flops.torch_utils.call import Call

_TASKS = ("panoptic", "instance", "semantic")


class SamSubject(TransformersSubject):
    """SAM and its successors, prompted with one point."""

    fixed_prompt = "one point, at the image's centre"

    def _prompt_inputs(self, image: torch.Tensor) -> dict[str, Any]:
        height, width = image.shape[-2:]
        return {
            "input_points": torch.tensor([[[[width / 2, height / 2]]]], dtype=image.dtype),
            "input_labels": torch.ones(1, 1, 1, dtype=torch.int64),
        }


class OneFormerSubject(TextSubject):
    """OneFormer, prompted with its task. With `is_training` it also reads a text for each query."""

    own_prompt = _TASKS[:1]

    def _vocabulary(self) -> int:
        return self._config.text_encoder_vocab_size

    def _encode(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        task = texts[0].strip().lower()
        if len(texts) > 1 or task not in _TASKS:
            task = _TASKS[0]
            self._note(
                f"OneFormer is prompted with one task: {', '.join(_TASKS)}. The prompt is none of "
                f"them, so the task is {task}. All three cost the same."
            )
        inputs = {"task_inputs": self._ids([f"the task is {task}"], self._config.task_seq_len)}
        if self._config.is_training:
            captions = self._config.num_queries - self._config.text_encoder_n_ctx
            length = self._config.text_encoder_context_length
            inputs["text_inputs"] = self._ids([f"a {task} photo"] * captions, length)[None]
        return inputs

    def _ids(self, texts: Sequence[str], length: int) -> torch.Tensor:
        tokens = self._tokenizer.encode(texts, length)
        return tokens.ids * tokens.mask

    def trainable_batch(self, call: Call) -> Call:
        """Add a second image: the contrastive loss compares images, so one gets no gradient."""
        if "text_inputs" not in call.kwargs:
            return call
        inputs = call.kwargs
        image, text = inputs["pixel_values"], inputs["text_inputs"]
        return Call(
            pixel_values=torch.cat([image, image.flip(-1)]),
            task_inputs=inputs["task_inputs"].repeat(2, 1),
            text_inputs=torch.cat([text, text.roll(1, -1)]),
            mask_labels=[*inputs["mask_labels"], inputs["mask_labels"][0].flip(-1)],
            class_labels=inputs["class_labels"] * 2,
        )

    def notes_on(self, data: ReportData) -> list[str]:
        if data.training == self._config.is_training:
            return []
        if data.training:
            return [
                "The config's is_training is false, so the text encoder and the contrastive loss "
                "of OneFormer's own training are missing. Override it to count them."
            ]
        return [
            "The config's is_training is true, so a text encoder runs that inference does not "
            "need. Override it to leave that out."
        ]


class EomtSubject(TransformersSubject):
    """EoMT. For semantic segmentation, its processor cuts an image into overlapping squares."""

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        if not self._processing.splits:
            return super().call(image, original, targets)
        crops = _squares(image)
        inputs = self._image_inputs(crops[0]) | {"pixel_values": torch.stack(crops)}
        if targets is not None:
            labels = self._labels(targets)
            inputs["mask_labels"] = _squares(labels["mask_labels"][0])
            inputs["class_labels"] = labels["class_labels"] * len(crops)
        return Call(**inputs)

    def notes_on(self, data: ReportData) -> list[str]:
        if data.training or not self.model.get_buffer("attn_mask_probs").any():
            return []
        return [
            "Its attn_mask_probs are not zero, so masks are predicted before each of the last "
            "blocks too. Training takes them to zero, and a trained EoMT then costs less."
        ]


def _squares(image: torch.Tensor) -> list[torch.Tensor]:
    """Cut an image into the fewest evenly spaced squares that cover it."""
    side, length = sorted(image.shape[-2:])
    along = -1 if image.shape[-1] == length else -2
    starts = torch.linspace(0, length - side, math.ceil(length / side)).long().tolist()
    return [image.narrow(along, start, side) for start in starts]
