"""Methods that learn next to nothing, for every score to stand beside."""

import torch
from torch import Tensor

INTERPOLATION_SIGMA_PX = 2.5


def interpolate(images: Tensor, hidden: Tensor, sigma_px: float = INTERPOLATION_SIGMA_PX) -> Tensor:
    """Fill hidden pixels with a Gaussian-weighted mean of the visible ones, band by band."""
    visible = ~hidden & images.isfinite()
    pixels = torch.arange(images.shape[-1], device=images.device)
    distance = (pixels[:, None] - pixels).abs() / sigma_px
    # The faint, wide tail reaches across holes where the Gaussian alone underflows.
    kernel = torch.exp(-(distance**2) / 2) + 1e-12 / (1 + distance) ** 4
    kernel = kernel * 1e6

    def blur(field: Tensor) -> Tensor:
        return kernel @ field @ kernel

    filled = blur(torch.where(visible, images, 0.0)) / blur(visible.float())
    return torch.where(visible, images, filled.nan_to_num(0.5))
