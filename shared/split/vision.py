"""Whether a cluster takes images, as the launcher, the scheduler and the encoder each work it out."""

import hashlib

import msgspec

from midspan.shared.config.settings import Settings
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.models.idefics3 import image_token_id


def takes_images(settings: Settings, checkpoint: Checkpoint) -> bool:
    return settings.max_images > 0 and image_token_id(checkpoint.config) is not None


def tower_identity(checkpoint: Checkpoint) -> str:
    """A scheduler asks only the encoders that have the same."""
    described = [checkpoint.revision, checkpoint.config, checkpoint.json("preprocessor_config.json")]
    return hashlib.sha256(msgspec.json.encode(described, order="sorted")).hexdigest()[:12]
