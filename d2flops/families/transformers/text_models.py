"""The open-vocabulary detectors, which are told their classes in words: the prompt."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from d2flops.data.dataset import Size
from d2flops.errors import InputError
from d2flops.families.transformers.subject import TransformersSubject
from d2flops.families.transformers.tokenizing import SpecialTokens, Tokenizer, Tokens
from d2flops.results.cost_data import ReportData
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import map_tensors

_BERT_TOKENS = SpecialTokens(start=101, end=102, full_stop=1012)
# The lengths that these models' processors pad a text to.
_OMDET_TOKENS = 77
_SAM3_TOKENS = 32


class TextSubject(TransformersSubject):
    """A model that reads a prompt. A subclass's `_encode` makes its arguments of that, once."""

    takes_prompt = True
    _is_a_detector = True
    _special_tokens: SpecialTokens | None = None

    def _vocabulary(self) -> int:
        return self._config.text_config.vocab_size

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._repository.tokenizer(), self._vocabulary(), self._special_tokens)

    def set_prompt(self, texts: Sequence[str]) -> None:
        super().set_prompt(texts)
        self._text_inputs = self._encode(texts)

    def _encode(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def _prompt_inputs(self, image: torch.Tensor) -> dict[str, Any]:
        return dict(self._text_inputs)

    def call_mapped(self, mapped: Any, call_on: Callable[[torch.Tensor], Call]) -> Call:
        """Add the prompt's tokens, unless the user's mapper gave a text of its own."""
        if isinstance(mapped, Mapping) and set(mapped) == {"pixel_values"}:
            mapped = mapped["pixel_values"].squeeze(0)
        call = super().call_mapped(mapped, call_on)
        if all(call.kwargs.get(key) is text for key, text in self._text_inputs.items()):
            return call
        if not call.args and call.kwargs.keys().isdisjoint(self._text_inputs):
            return Call(**self._text_inputs, **call.kwargs)
        self._note("The mapper gave the model a text of its own, in the place of the prompt.")
        return call

    def _note(self, note: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, note]))

    def _padded(self, texts: Sequence[str], length: int) -> Tokens:
        """Tokenize to a fixed length, which alone decides the cost. Notes any text that is cut."""
        tokens = self._tokenizer.encode(texts, length)
        cut = [text for text, count in zip(texts, tokens.lengths, strict=True) if count > length]
        if cut:
            by_estimate = ", by our estimate," if self._tokenizer.estimates else ""
            more = f" and of {len(cut) - 1:,} more" if len(cut) > 1 else ""
            self._note(
                f"The model reads {length} tokens of a text, so{by_estimate} it does not see the "
                f'end of "{cut[0][:40]}..."{more}.'
            )
        return tokens

    def _note_the_estimate(self, tokens: int) -> None:
        if self._tokenizer.estimates:
            self._note(
                f"The model came with no tokenizer, so the prompt's {tokens:,} tokens are an "
                "estimate, and so is the work on them. Save its tokenizer beside the config for "
                "an exact count."
            )


class GroundingDinoSubject(TextSubject):
    """Grounding DINO reads all the classes as one caption, with a full stop after each."""

    _special_tokens = _BERT_TOKENS

    def _encode(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        caption = " ".join(f"{text.strip().lower().removesuffix('.')}." for text in texts)
        ids, mask, (count,) = self._tokenizer.encode([caption])
        if count > (limit := self._config.max_text_len):
            about = "about " if self._tokenizer.estimates else ""
            raise InputError(
                f"The prompt has {about}{count:,} tokens, but {self._task} reads at most {limit}. "
                "Name fewer classes with `prompt=`."
            )
        self._note_the_estimate(count)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}

    def _classes(self) -> int:
        """A label indexes the prompt. transformers 4.40's loss also needs it below `num_labels`."""
        return min(len(self.prompt), super()._classes())


class OwlSubject(TextSubject):
    """OWL-ViT and OWLv2 read each class by itself."""

    def _encode(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        length = self._tokenizer.longest(self._config.text_config.max_position_embeddings)
        ids, mask, _ = self._padded(texts, length)
        return {"input_ids": ids, "attention_mask": mask}


class _NoCache:
    """Replaces one of OmDet-Turbo's caches of encoded texts, and keeps nothing."""

    def has(self, key: Any) -> bool:
        return False

    def put(self, key: Any, value: Any) -> None:
        pass


class OmDetSubject(TextSubject):
    """OmDet-Turbo reads each class by itself, and a sentence that lists them."""

    def _encode(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        length = min(_OMDET_TOKENS, self._config.text_config.max_position_embeddings)
        classes = self._padded(texts, length)
        task = self._padded([f"Detect {', '.join(texts)}."], length)
        self._note_the_estimate(int(task.mask.sum()))  # its decoder gets them without the padding
        return {
            "classes_input_ids": classes.ids,
            "classes_attention_mask": classes.mask,
            "tasks_input_ids": task.ids,
            "tasks_attention_mask": task.mask,
            "classes_structure": torch.tensor([len(texts)]),
        }

    def adjust(self, mode: str, shape: Size | None) -> None:
        """Turn off its caches, or the count would depend on the texts that it has seen before."""
        vars(self.model).update(language_cache_class=_NoCache(), language_cache_prompt=_NoCache())

    def notes_on(self, data: ReportData) -> list[str]:
        note = (
            "The text encoder is counted for every image. In use the model caches its results, so "
            "later images with the same prompt cost that part less."
        )
        return [note, *super().notes_on(data)]


class Sam3Subject(TextSubject):
    """SAM 3 finds one class in each row of a batch. The image is encoded once for them all."""

    def _encode(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        length = min(_SAM3_TOKENS, self._config.text_config.max_position_embeddings)
        ids, mask, _ = self._padded(texts, length)
        if len(texts) > 1:
            self._note(
                "SAM 3 finds one class at a time. The image is encoded once, and all that follows "
                f"runs for each of the {len(texts):,} texts."
            )
        return {"input_ids": ids, "attention_mask": mask}

    def _image_inputs(self, image: torch.Tensor) -> dict[str, Any]:
        inputs = super()._image_inputs(image)
        return inputs | {"pixel_values": _rows(inputs["pixel_values"], len(self.prompt))}

    def adjust(self, mode: str, shape: Size | None) -> None:
        """Encode each image once and repeat the result for every text, as a user would."""
        if (texts := len(self.prompt)) < 2:
            return

        def each_image(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return inputs[0][::texts], *inputs[1:]

        def every_text(_: nn.Module, inputs: Any, output: Any) -> Any:
            return map_tensors(output, lambda tensor, _: _rows(tensor, texts))

        encoder = self.model.get_submodule("vision_encoder")
        encoder.register_forward_pre_hook(each_image)
        encoder.register_forward_hook(every_text)


def _rows(batch: torch.Tensor, count: int) -> torch.Tensor:
    """Repeat each row of a batch `count` times. For a batch of one, that takes no memory."""
    return batch[:, None].expand(-1, count, *batch.shape[1:]).flatten(0, 1)
