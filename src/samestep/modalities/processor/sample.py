"""Documents with random media, for the start-up probe and for trial micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from samestep.modalities.media_records import SLOTS
from samestep.modalities.processor.collator import with_media
from samestep.modalities.processor.encoding import PartsTemplate
from samestep.models.processor import Processor
from samestep.types import Batch


@dataclass(frozen=True)
class RandomMedia:
    """See `samestep.types.MediaSample`."""

    processor: Processor
    kinds: Sequence[str]
    side: int  # of the image, in pixels

    @cached_property
    def text(self) -> str:
        return PartsTemplate(self.processor.tokenizer).prompt("".join(SLOTS[kind] for kind in self.kinds))

    @cached_property
    def ids(self) -> np.ndarray:
        return self._inputs([0])["input_ids"][0].numpy()

    def add_to(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        return with_media(batch, self._inputs(seeds))

    def _inputs(self, seeds: Sequence[int]) -> dict[str, Tensor]:
        images, clips, processor = [], [], self.processor
        for draw in map(np.random.default_rng, seeds):
            if "image" in self.kinds:
                from PIL import Image

                images.append([Image.fromarray(draw.integers(0, 256, (self.side, self.side, 3), np.uint8))])
            if "audio" in self.kinds:
                samples = int(processor.rate * min(1, processor.longest_seconds or 1))
                clips.append(draw.uniform(-0.5, 0.5, samples).astype(np.float32))
        return processor([self.text] * len(seeds), images, clips)
