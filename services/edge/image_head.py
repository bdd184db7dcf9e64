"""The head stage for a step with images, whose rows take the place of their tokens' embeddings."""

from collections.abc import Iterator
from typing import cast

import torch

from midspan.kernels.backend import LocalProgram, Taps
from midspan.services.edge.core.step import EdgeStep
from midspan.shared.config.settings import Settings
from midspan.shared.runner.model_runner import ModelRunner


def image_obstacle(settings: Settings) -> str | None:
    """Why this edge cannot take images."""
    if settings.edge_tp > 1:
        return "an edge with --edge-tp takes no images"
    if settings.edge_model:
        return "an edge with --edge-model takes no images, since that checkpoint's vision tower is not read"
    return None


def has_image_rows(step: EdgeStep) -> bool:
    for sequence, chunk in zip(step.sequences, step.batch, strict=True):
        if sequence.admission.images and chunk.start < sequence.admission.images[-1].end:
            return True
    return False


class ImageHead:
    """The head, cut after its embedding. It shares the whole head's weights and KV."""

    def __init__(self, runner: ModelRunner) -> None:
        embed, *layers = runner.graphs[0]
        whole = cast(LocalProgram, runner.stages[0])
        self._dtype = runner.backend.dtype
        self._embed = whole.variant([embed])
        self._layers = whole.variant(layers) if layers else None

    def run(self, step: EdgeStep, out: torch.Tensor, taps: Taps | None) -> int:
        """As a program's `run`."""
        hidden = self._embed.forward(step.batch, step.tokens, taps=taps)
        for first, rows in self._image_rows(step):
            hidden[first : first + len(rows)] = rows
        if not self._layers:
            out[: len(hidden)] = hidden
            return len(hidden)
        embedding_laps = taps.laps if taps else []
        count = self._layers.run(step.batch, hidden, out, taps=taps)
        if taps:
            taps.laps = embedding_laps + taps.laps
        return count

    def _image_rows(self, step: EdgeStep) -> Iterator[tuple[int, torch.Tensor]]:
        """Each run of image rows in the step, as [rows, width], with the number of its first row."""
        chunk_row = 0
        for sequence, chunk in zip(step.sequences, step.batch, strict=True):
            for image in sequence.admission.images:
                if part := image.between(chunk.start, chunk.end):
                    values = torch.frombuffer(bytearray(part.rows), dtype=self._dtype)
                    yield chunk_row + part.start - chunk.start, values.view(part.end - part.start, -1)
            chunk_row += chunk.rows
