"""Ground truth in the form that Ultralytics' losses take."""

from typing import Any

import torch
from torch.nn import functional

from d2flops.data.dataset import Size
from d2flops.data.targets import Targets
from d2flops.families.ultralytics.preprocessing import margins
from d2flops.families.ultralytics.recipe import arguments_of

_MASK_STRIDE = 4


def labels_for(task: str, network: Any, targets: Targets, size: Size) -> dict[str, torch.Tensor]:
    """The labels of a batch of one image. `targets` lie in the middle of its padded `size`."""
    if task == "classify":
        return {"cls": torch.zeros(1, dtype=torch.int64)}
    if task == "depth":
        return {"depth": torch.linspace(1, 10, size[0])[None, :, None].repeat(1, 1, size[1])}
    head, padding = network.model[-1], margins(targets.size, size)
    if task == "semantic":
        return {"semantic_mask": functional.pad(targets.label_map(head.nc), padding)[None]}

    corner, sides = torch.tensor(padding[::2]), torch.tensor(size[::-1])
    centres, extents = targets.centred_boxes().split(2, dim=1)
    columns = [(centres + corner) / sides, extents / sides]
    if task == "obb":
        columns.append(torch.zeros(len(centres), 1))  # upright
    labels = {
        "batch_idx": torch.zeros(len(centres)),
        "cls": targets.labels(head.nc).float()[:, None],
        "bboxes": torch.cat(columns, dim=1),
        "resized_shape": torch.tensor([size]),
    }
    if task == "pose":
        keypoints = targets.keypoints(head.kpt_shape[0])
        keypoints[..., :2] = (keypoints[..., :2] + corner) / sides
        labels["keypoints"] = keypoints
    if task == "segment":
        in_one_map = arguments_of(network)["overlap_mask"]
        masks = _object_numbers(targets)[None] if in_one_map else targets.masks()
        for key, full in {"masks": masks, "sem_masks": targets.label_map(head.nc)[None]}.items():
            labels[key] = functional.pad(full, padding)[:, ::_MASK_STRIDE, ::_MASK_STRIDE]
    return labels


def _object_numbers(targets: Targets) -> torch.Tensor:
    """One map, in which each object has its number from 1, and small ones lie on top."""
    numbers, masks = torch.zeros(targets.size, dtype=torch.int64), targets.masks()
    for index in masks.sum((1, 2)).argsort(descending=True).tolist():
        numbers[masks[index]] = index + 1
    return numbers
