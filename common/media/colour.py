"""Conversion of HDR and wide-gamut video to sRGB. FFmpeg's own spends two seconds on a table for each video."""

import functools

import numpy as np

# Codes of ITU-T H.273, as FFmpeg reports them.
PQ = 16
HLG = 18
BT709 = 1
BT2020 = 9
PRIMARIES = {  # (x, y) of red, green and blue
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
D65 = (0.3127, 0.3290)
HLG_WHITE = 0.75  # the signal of a white sheet of paper, by BT.2408
PQ_WHITE = 203  # the same white in cd/m²
KNEE = 0.8  # light up to this share of white is kept as it is
LEVELS = 1 << 16


def needs_conversion(transfer: int, primaries: int) -> bool:
    return transfer in (PQ, HLG) or (primaries in PRIMARIES and primaries != BT709)


def _hlg_to_light(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


@functools.cache
def _light_table(transfer: int) -> np.ndarray:
    """Returns a lookup table from each 16-bit signal level to linear light, with white at 1."""
    signal = np.linspace(0, 1, LEVELS)
    if transfer == HLG:  # on a screen of ordinary brightness, for which its system gamma is 1
        light = _hlg_to_light(signal) / _hlg_to_light(np.array(HLG_WHITE))
    elif transfer == PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / PQ_WHITE
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@functools.cache
def _srgb_table() -> np.ndarray:
    """Returns a lookup table from 16-bit linear light to 8-bit sRGB."""
    light = np.linspace(0, 1, LEVELS)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)


def _to_xyz(primaries: int) -> np.ndarray:
    points = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*PRIMARIES[primaries], D65)])
    colours = points[:3].T
    return colours * np.linalg.solve(colours, points[3])


@functools.cache
def _to_bt709(primaries: int) -> np.ndarray:
    return np.linalg.solve(_to_xyz(BT709), _to_xyz(primaries)).astype(np.float32)


def _roll_off(light: np.ndarray) -> np.ndarray:
    """Compresses highlights so that they approach 1. A pixel's channels are scaled together, which keeps its hue."""
    brightest = np.maximum(functools.reduce(np.maximum, light), KNEE)
    over = brightest - KNEE
    room = 1 - KNEE
    return light * ((KNEE + room * over / (room + over)) / brightest)


def _convert(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    light = _light_table(transfer)[pixels.reshape(-1, 3).T]  # (3, H * W)
    # einsum is used because a matrix product would start a pool of threads in every worker.
    light = np.einsum("ij,jn->in", _to_bt709(primaries if primaries in PRIMARIES else BT2020), light)
    if transfer in (PQ, HLG):
        light = _roll_off(light)
    levels = (light.clip(0, 1) * (LEVELS - 1)).astype(np.uint16)
    return _srgb_table()[levels.T].reshape(pixels.shape)


def to_srgb(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Converts uint16 (H, W, 3) to uint8 sRGB, in strips, since a whole photograph's floats would take gigabytes."""
    strips = np.array_split(pixels, min(pixels.size // (1 << 20) + 1, len(pixels)))
    return np.concatenate([_convert(strip, transfer, primaries) for strip in strips])
