"""Architectures as settings, and the table of sizes. Nothing here needs PyTorch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from allsky.config import Settings

Count = Annotated[int, Field(ge=1, le=1024)]


class SwinSize(Settings):
    """SatVision-TOA's SwinV2: 4 × 4 patches of a 128 × 128 chip, four stages, window 8."""

    kind: Literal["svtoa"] = "svtoa"
    width: int = Field(ge=1, le=8192)
    """Of the first stage; each later stage doubles it."""
    depths: tuple[Count, Count, Count, Count]
    """Blocks in each stage."""
    heads: tuple[Count, Count, Count, Count]
    """Attention heads in each stage."""
    drop_path: float = Field(0.1, ge=0, lt=1)
    """The last block's chance of being skipped in training; it rises linearly from 0."""

    @property
    def summary(self) -> str:
        return f"SwinV2 of width {self.width} and depths {', '.join(map(str, self.depths))}"

    @model_validator(mode="after")
    def _heads_divide_widths(self) -> Self:
        for stage, heads in enumerate(self.heads):
            if (width := self.width << stage) % heads:
                raise ValueError(
                    f"{heads} heads do not divide stage {stage}'s width of {width}; "
                    "change model.width or model.heads"
                )
        return self


SWIN_SIZES = {
    "tiny": SwinSize(width=32, depths=(2, 2, 2, 2), heads=(1, 2, 4, 8)),
    "small": SwinSize(width=96, depths=(2, 2, 6, 2), heads=(3, 6, 12, 24)),
    "base": SwinSize(width=128, depths=(2, 2, 18, 2), heads=(4, 8, 16, 32)),
    "large": SwinSize(width=192, depths=(2, 2, 18, 2), heads=(6, 12, 24, 48)),
    "huge": SwinSize(width=352, depths=(2, 2, 18, 2), heads=(4, 8, 16, 32)),
    "giant": SwinSize(width=512, depths=(2, 2, 42, 2), heads=(16, 32, 64, 128)),
}
