"""Methods that learn next to nothing, for every score to stand beside."""

import torch
from torch import Tensor

from allsky.models.card import ModelCard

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


def climatology(card: ModelCard, shape: torch.Size) -> Tensor:
    """The training labels' class shares or mean, by height in a curtain, in this shape."""
    assert card.label_fit
    by_class = torch.tensor(card.label_fit.climatology).T
    return (by_class[:, None] if len(shape) > 2 else by_class[:, 0]).expand(shape)


def per_pixel_regression(card: ModelCard, chips: Tensor) -> Tensor:
    """Linear, or logistic for classes. For a chip's label, it takes each band's mean."""
    assert card.labels and card.label_fit
    offset, scale = (chips.new_tensor(values) for _, values in card.scaling)
    bands = ((chips.movedim(1, -1) - offset) / scale).nan_to_num()
    bands = bands.mean((1, 2)) if card.labels.extent == "chip" else bands
    rows = chips.new_tensor(card.label_fit.linear)
    told = (bands @ rows[:, :-1].T + rows[:, -1]).movedim(-1, 1)
    return told.softmax(dim=1) if card.labels.classes else told
