"""How many images a request may have, and how large."""

from pydantic import Field

from midspan.shared.config.group import Group


class ImageSettings(Group):
    heading = "Images"

    max_images: int = Field(
        16, ge=0, le=256, description="the most images in a request; 0 serves text alone, with no vision tower"
    )
    max_image_mb: int = Field(5, ge=1, le=48, description="the largest image file")
    max_image_megapixels: int = Field(50, ge=1, le=80, description="the most pixels in an image, in millions")
