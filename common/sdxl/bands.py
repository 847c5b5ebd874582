"""A picture cut into horizontal bands, one for each rank, and all that the ranks tell each other about it.

A layer needs three things from other bands: the row above and below (convolutions), GroupNorm statistics, and
keys and values (attention). In a synchronous step it waits for them. In a stale step it reads what arrived
during the step before, and its own values travel behind the layers that follow (DistriFusion, arXiv 2402.19481).
"""

import collections
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import UserError

GROUP = 64  # how many channels of a token share a quantisation scale, which is one head's
LEVELS = 7  # quantisation levels on each side of zero

LAYERS_PER_MESSAGE = 32  # how many layers' stale exchanges start together
SMALL_BYTES = 1 << 17  # above this, packing a message costs more than sending it alone
Swap = tuple[int, Tensor, Tensor]  # a peer, what to send it, and where its answer goes


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises (..., D) to four bits a value.

    Returns uint8 (..., groups, D / groups / 2) with two codes in each byte, and scales (..., groups, 1) in x's dtype.
    """
    grouped = x.unflatten(-1, (-1, math.gcd(x.shape[-1], GROUP)))
    scales = grouped.abs().amax(-1, keepdim=True) / LEVELS
    steps = grouped.float() / scales.float().clamp(min=1e-20)
    low, high = (steps.round().clamp(-LEVELS, LEVELS) + LEVELS).to(torch.uint8).chunk(2, dim=-1)
    return (low + 16 * high).contiguous(), scales.contiguous()


def restore(codes: Tensor, scales: Tensor) -> Tensor:
    """Undoes `quantise`, up to its rounding."""
    steps = torch.cat([codes % 16, codes // 16], dim=-1).to(scales.dtype) - LEVELS
    return (steps * scales).flatten(-2)


def split_rows(rows: int, parts: int, unit: int = 1) -> list[int]:
    """Returns the most even band heights whose cuts lie on multiples of `unit`, so that every level halves alike."""
    units = math.ceil(rows / unit)
    if parts > units:
        raise UserError(
            f"a latent side of {rows} makes at most {units} bands, not {parts}: use fewer ranks or a larger picture"
        )
    heights = [(units + i) // parts * unit for i in range(parts)]
    heights[-1] -= units * unit - rows
    return heights


def gather_bands(band: Tensor, sizes: Sequence[int], axis: int, group: dist.ProcessGroup | None = None) -> list[Tensor]:
    """Returns every rank's band. Their lengths along `axis` are `sizes`."""
    if len(sizes) == 1:
        return [band]
    shape = list(band.shape)
    shape[axis] = max(sizes)
    padded, whole = band.new_zeros(shape), band.new_empty(len(sizes), *shape)
    padded.narrow(axis, 0, band.shape[axis]).copy_(band)
    dist.all_gather(list(whole), padded, group=group)
    return [part.narrow(axis, 0, size) for part, size in zip(whole, sizes)]


def _pool(table: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pools each band's (mean, variance) into the picture's mean, and its variance within and between the bands."""
    means, variances = table.unbind(1)
    mean = (means * shares).sum(0)
    return mean, (variances * shares).sum(0), ((means - mean).square() * shares).sum(0)


class Bands:
    """One rank's band of a picture, with its buffers and its exchanges with the other bands.

    remember: keep each layer's buffers between steps, which stale steps need.
    extrapolate: carry stale rows on along their last step's change. They are most of the error at a seam.
    compress: stale steps send the change of keys and values in four bits. What that misses is part of the next change.
    """

    def __init__(
        self,
        heights: Sequence[int],
        group: dist.ProcessGroup | None = None,
        remember: bool = False,
        extrapolate: bool = True,
        compress: bool = False,
    ) -> None:
        self.compress = compress
        self.heights, self.group, self.remember, self.extrapolate = list(heights), group, remember, extrapolate
        self.index, self.count = dist.get_rank(group), len(heights)
        self.start = sum(heights[: self.index])
        self.level = 0  # how often the picture has been halved
        self.stale = False
        self._buffers: dict[Hashable, Tensor] = {}
        self._shares: dict[int, Tensor] = {}
        self._tables: dict[Hashable, tuple[Tensor, Tensor]] = {}  # each GroupNorm's moments, and the bands' shares
        self._drifts: dict[Hashable, tuple[Tensor, Tensor]] = {}  # what `_plan_drifts` gave for this step
        self._queued: list[list[Swap]] = []
        self._travelling: list[tuple[list[Any], object]] = []  # pending requests, and the tensors to keep alive
        self._unpack: list[tuple[Tensor, list[Tensor]]] = []
        self._changes: list[tuple[Tensor, Tensor, Tensor]] = []  # another band's keys and values, codes, scales

    def _rows(self) -> list[int]:
        return [math.ceil(height / 2**self.level) for height in self.heights]

    def _buffer(self, key: Hashable, like: Tensor, *shape: int) -> Tensor:
        # Queued receives may start now: the layers that read their buffers have been launched.
        if len(self._queued) >= LAYERS_PER_MESSAGE:
            self._start()
        if not self.remember:
            return like.new_empty(shape)
        if key not in self._buffers:
            self._buffers[key] = like.new_empty(shape)
        return self._buffers[key]

    def _start(self) -> None:
        """Starts the queued swaps. A message costs more than its bytes, so a peer's small ones travel as one."""
        parcels: dict[Hashable, list[Swap]] = collections.defaultdict(list)
        for i, (peer, mine, theirs) in enumerate(itertools.chain(*self._queued)):
            small = max(mine.nbytes, theirs.nbytes) <= SMALL_BYTES  # both ends must decide alike
            parcels[(peer, mine.dtype) if small else i].append((peer, mine, theirs))
        self._queued, ops = [], []
        for swaps in parcels.values():
            peer, mine, theirs = swaps[0]
            if len(swaps) > 1:
                places = [place.view(-1) for _, _, place in swaps]
                mine, theirs = torch.cat([part.view(-1) for _, part, _ in swaps]), mine.new_empty(sum(map(len, places)))
                self._unpack.append((theirs, places))
            ops.append(dist.P2POp(dist.irecv, theirs, group=self.group, group_peer=peer))
            ops.append(dist.P2POp(dist.isend, mine, group=self.group, group_peer=peer))
        if ops:
            self._travelling.append((dist.batch_isend_irecv(ops), ops))

    def finish(self) -> None:
        """Waits for all exchanges. A step ends with this, since a CUDA graph must contain its own waits."""
        self._start()
        for works, _ in self._travelling:
            for work in works:
                work.wait()
        for parcel, places in self._unpack:
            torch._foreach_copy_(places, parcel.split([len(place) for place in places]))
        for part, codes, scales in self._changes:
            part += restore(codes, scales)
        self._travelling, self._unpack, self._changes = [], [], []
        self._drifts = {}

    def _exchange(self, swaps: list[Swap]) -> None:
        self._queued.append(swaps)
        if not self.stale:
            self.finish()

    def _with_all(self, parts: Sequence[Tensor]) -> list[Swap]:
        return [(peer, parts[self.index], parts[peer]) for peer in range(self.count) if peer != self.index]

    def _edges(self, layer: Hashable, x: Tensor) -> tuple[Tensor, list[Swap]]:
        """Returns the buffer (2, B, 1, W, C) where the rows above and below arrive, and the swaps that fill it."""
        theirs, ours = self._buffer((layer, "edges"), x, 2, 2, x.shape[0], 1, x.shape[3], x.shape[1])
        swaps = []
        for side, (peer, row) in enumerate(((self.index - 1, x[:, :, :1]), (self.index + 1, x[:, :, -1:]))):
            if 0 <= peer < self.count:
                swaps.append((peer, ours[side].copy_(row.permute(0, 2, 3, 1)), theirs[side]))
        return theirs, swaps

    @staticmethod
    def _extend(x: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([rows[0], x.permute(0, 2, 3, 1), rows[1]], dim=1).permute(0, 3, 1, 2)  # channels-last

    def halo(self, layer: Hashable, x: Tensor) -> Tensor:
        """Extends (B, C, h, W) to (B, C, h + 2, W) with the neighbours' rows. Follow it with `clear_border`."""
        rows, swaps = self._edges(layer, x)
        older = self._buffer((layer, "older"), x, *rows.shape) if self.remember and self.extrapolate else None
        self._exchange(swaps)
        if older is None:
            return self._extend(x, rows)
        extended = self._extend(x, older.lerp(rows, 2) if self.stale else rows)
        older.copy_(rows)
        return extended

    def keep_halo(self, layer: Hashable, x: Tensor) -> Tensor:
        """Leaves `layer`'s buffers as `halo` would have, for an `x` that came with its halo."""
        if self.remember:
            ends = x[:, :, :: x.shape[2] - 1].permute(2, 0, 3, 1)[:, :, None]  # (2, B, 1, W, C)
            rows = self._buffer((layer, "edges"), x, 2, *ends.shape)[0]
            if self.extrapolate:
                self._buffer((layer, "older"), x, *rows.shape).copy_(ends)
            rows.copy_(ends)
        return x

    def clear_border(self, x: Tensor) -> Tensor:
        """Zeros the halo rows that lie outside the picture, as a convolution's padding would."""
        for row in [0] * (self.index == 0) + [-1] * (self.index == self.count - 1):
            x[:, :, row].zero_()
        return x

    def statistics(self, layer: Hashable, moments: Tensor, x: Tensor, halo: bool) -> tuple[Tensor, Tensor]:
        """Returns the picture's (mean, variance) from this band's, fp32 (2, B, groups), and x, with a halo if asked.

        GroupNorm, SiLU and a convolution follow each other. Raw rows can travel with the statistics and be
        normalised on arrival, which saves one of two waits. Stale rows should keep their own step's statistics.
        """
        rows, swaps = self._edges(layer, x) if halo else (x, [])
        table = self._buffer((layer, "moments"), moments, self.count, *moments.shape)
        if self.level not in self._shares:  # they are made once, since a graph can't capture a copy from the host
            self._shares[self.level] = moments.new_tensor(self._rows()).view(-1, 1, 1) / sum(self._rows())
        if self.remember:
            self._tables[layer] = table, self._shares[self.level]
        if self.stale:
            self._drifts = self._drifts or self._plan_drifts()
            offset, factor = self._drifts[layer]
        table[self.index] = moments
        self._exchange(swaps + self._with_all(table.unbind()))
        if self.stale:
            return torch.addcmul(offset, factor, moments), self._extend(x, rows) if halo else x
        mean, within, between = _pool(table, self._shares[self.level])
        return torch.stack([mean, within + between]), self._extend(x, rows) if halo else x

    def _plan_drifts(self) -> dict[Hashable, tuple[Tensor, Tensor]]:
        """Returns each layer's offset and factor from this band's new moments to the picture's, by the last step's.

        The other bands are taken to have drifted as this one has. A ratio keeps their variances positive. All layers
        go at once, which saves some twenty small kernels in each.
        """
        drifts: dict[Hashable, tuple[Tensor, Tensor]] = {}
        for shape in {table.shape for table, _ in self._tables.values()}:
            layers = [layer for layer, (table, _) in self._tables.items() if table.shape == shape]
            tables, shares = zip(*(self._tables[layer] for layer in layers))
            stacked = torch.stack(tables, dim=2)  # (bands, 2, layers, B, groups)
            mean, within, between = _pool(stacked, torch.stack(shares, dim=1))
            own_mean, own_variance = stacked[self.index]
            growth = within / (own_variance + 1e-6)
            offsets = torch.stack([mean - own_mean, between + 1e-6 * growth], dim=1)
            factors = torch.stack([torch.ones_like(growth), growth], dim=1)
            drifts |= zip(layers, zip(offsets, factors))
        return drifts

    def gather(self, layer: Hashable, tokens: Tensor) -> Tensor:
        """Gathers (B, this band's tokens, D) into (B, the picture's tokens, D)."""
        rows = self._rows()
        counts = [tokens.shape[1] // rows[self.index] * n for n in rows]
        whole = self._buffer(layer, tokens, sum(counts), tokens.shape[0], tokens.shape[2])  # a band is contiguous
        parts = [whole[a:b] for a, b in itertools.pairwise(itertools.accumulate(counts, initial=0))]
        parts[self.index].copy_(tokens.transpose(0, 1))
        if self.compress:
            self._send_change(layer, parts)
        else:
            self._exchange(self._with_all(parts))
        return whole.transpose(0, 1)

    def _send_change(self, layer: Hashable, parts: Sequence[Tensor]) -> None:
        """Sends this band's keys and values: whole in a synchronous step, or their quantised change in a stale one."""
        mine = parts[self.index]
        known = self._buffer((layer, "known"), mine, *mine.shape)  # this band as the other ranks know it
        if not self.stale:
            known.copy_(mine)
            self._exchange(self._with_all(parts))
            return
        message = quantise(mine - known)
        known += restore(*message)
        swaps: list[Swap] = []
        for peer, _, part in self._with_all(parts):
            codes, scales = (sent.new_empty(len(part), *sent.shape[1:]) for sent in message)
            swaps += [(peer, message[0], codes), (peer, message[1], scales)]
            self._changes.append((part, codes, scales))
        self._exchange(swaps)

    def average(self, layer: Hashable, value: Tensor) -> Tensor:
        """Returns the mean over the picture's tokens, given the mean over this band's."""
        rows = self._rows()
        share = value * (rows[self.index] / sum(rows))
        total, mine = self._buffer(layer, share, 2, *share.shape)
        result = total - mine + share if self.stale else total
        mine.copy_(share)
        self._travelling.append(([dist.all_reduce(total.copy_(share), group=self.group, async_op=True)], total))
        if not self.stale:
            self.finish()
        return result
