"""Choosing the bands of an imager that allsky has no table for."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import Field, ValidationError

from allsky.channels import CHANNELS, KELVIN, MODIS, PERCENT, Channel, bands_of, declare, match
from allsky.config import Settings, describe, read_yaml
from allsky.errors import UserError, listing, unknown

MAX_BANDS = 512
_SHORTEST_THERMAL_UM, _LONGEST_SOLAR_UM = 2.5, 5.0

# A file's unit: ours, and the gain and shift to it.
_UNITS = {
    **dict.fromkeys(("%", "percent"), (PERCENT, 1, 0.0)),
    "1": (PERCENT, 100, 0.0),
    **dict.fromkeys(("k", "kelvin", "degk", "degrees_k", "degree_k"), (KELVIN, 1, 0.0)),
    **dict.fromkeys(("degc", "celsius", "degree_celsius", "degrees_celsius"), (KELVIN, 1, 273.15)),
}


@dataclass(frozen=True)
class Offer:
    """What a file says about one of its variables."""

    variable: str
    unit: str | None = None
    wavelength_um: float | None = None
    calibrated: bool = False
    """By satpy, whose unit no declaration changes."""


@dataclass(frozen=True)
class Choice:
    """A band is its variable × gain + shift."""

    variable: str
    band: Channel
    gain: float
    shift: float


class Declaration(Settings):
    """What the user says about a variable, in place of its file."""

    wavelength_um: float = Field(gt=0.1, lt=100)
    unit: str | None = None


def read_declarations(file: Path) -> dict[str, Declaration]:
    """Lines like `IR_108: 10.8` or `IR_108: {wavelength_um: 10.8, unit: K}`."""
    if not file.is_file():
        raise UserError(f"{file} does not exist.")
    declarations = {}
    for variable, entry in read_yaml(file).items():
        try:
            fields = entry if isinstance(entry, dict) else {"wavelength_um": entry}
            declarations[str(variable)] = Declaration.model_validate(fields)
        except ValidationError as error:
            raise UserError(
                f"{file}, {variable}: {describe(error)} Write a line for each band, like "
                "`IR_108: {wavelength_um: 10.8, unit: K}`."
            ) from None
    return declarations


def choose_bands(
    offers: Sequence[Offer],
    sensor: str,
    declarations: Mapping[str, Declaration],
    channels: Iterable[str],
) -> tuple[Choice, ...]:
    """The named channels, or else the declared ones, or else those like SatVision's."""
    by_name = {offer.variable.lower(): offer for offer in offers}

    def find(name: str) -> Offer:
        if (key := name.lower().removeprefix(f"{sensor}_")) not in by_name:
            raise unknown("band", name, by_name)
        return by_name[key]

    for name, declared in declarations.items():
        offer = find(name)
        by_name[offer.variable.lower()] = replace(
            offer,
            unit=offer.unit if offer.calibrated else declared.unit or offer.unit,
            wavelength_um=declared.wavelength_um,
        )
    named = [name.strip() for name in ",".join(channels).split(",") if name.strip()]
    known = [o for o in by_name.values() if o.wavelength_um and str(o.unit).lower() in _UNITS]
    if named == ["all"] or not (named or declarations):
        chosen = [_choice(offer, sensor) for offer in known]
        places = match(bands_of(MODIS), [choice.band for choice in chosen])
        chosen = chosen if named else [chosen[place] for place in places if place is not None]
    else:
        chosen = [_choice(find(name), sensor) for name in named or declarations]
    if left_out := [o.variable for o in by_name.values() if o.wavelength_um and o not in known]:
        logging.getLogger("allsky").info("Not reflectance or temperature: %s.", listing(left_out))
    if not chosen:
        raise UserError(
            f"None of {listing(offer.variable for offer in offers)} is known to be reflectance or "
            "brightness temperature near a wavelength of SatVision's. Name some with --channels, "
            "or declare their wavelengths and units with --bands FILE.yaml."
        )
    if len(chosen) > MAX_BANDS:
        raise UserError(f"A store holds at most {MAX_BANDS} bands. Name fewer with --channels.")
    if len({choice.band.name for choice in chosen}) < len(chosen):
        raise UserError(f"{listing(c.variable for c in chosen)} do not all have different names.")
    return tuple(chosen)


def conversion(unit: str | None, what: str) -> tuple[str, float, float]:
    """Our unit for a file's, and the gain and shift to it."""
    if str(unit).lower() not in _UNITS:
        raise UserError(
            f"{what} has the unit '{unit or ''}'. Bands must be reflectance (% or 1) or "
            "brightness temperature (K or degC). If it is one, declare that with --bands."
        )
    return _UNITS[str(unit).lower()]


def _choice(offer: Offer, sensor: str) -> Choice:
    unit, gain, shift = conversion(offer.unit, offer.variable)
    if offer.wavelength_um is None:
        raise UserError(f"{offer.variable} has no wavelength. Declare it with --bands FILE.yaml.")
    if (
        offer.wavelength_um < _SHORTEST_THERMAL_UM
        if unit == KELVIN
        else offer.wavelength_um > _LONGEST_SOLAR_UM
    ):
        raise UserError(
            f"{offer.variable} cannot be in {unit} at {offer.wavelength_um:g} µm. "
            "Correct that with --bands."
        )
    name = re.sub(r"\W+", "_", f"{sensor} {offer.variable}".strip().lower())
    built_in = name in CHANNELS and CHANNELS[name].unit == unit
    band = CHANNELS[name] if built_in else declare(name, unit, round(offer.wavelength_um, 4))
    return Choice(offer.variable, band, gain, shift)
