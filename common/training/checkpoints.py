"""Sharded training checkpoints: written in the background, whole or not at all, and checked when read."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..console import is_main, log, warn
from ..errors import UserError, differences, one_line
from ..files import check_version, write_json
from ..models.checkpoint_files import read_state, write_rows
from ..models.save import group_into_files
from ..runtime import devices, ranks
from ..runtime.fsdp import first_row, local

FORMAT_VERSION = 3
COPY_SHARE = 0.75  # of a node's free memory, which a checkpoint's copy may take. Training needs the rest.


def _saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("step_" + "[0-9]" * 9))


def _is_only_ours(path: Path) -> bool:
    """Returns False for a link, and for a checkpoint with another file in it, such as `keep_checkpoint`'s KEPT.txt."""
    names = r"state\.json|shard-[\d-]+model-[\d-]+of-\d+\.safetensors"
    return not path.is_symlink() and all(re.fullmatch(names, name) for name in os.listdir(path))


def _step(path: Path) -> int:
    return int(path.name[5:])


def has_checkpoints(folder: Path) -> bool:
    return bool(_saved(folder))


def newest_record(folder: Path) -> dict[str, Any] | None:
    """Returns the newest state.json that is whole, or None."""
    for path in reversed(_saved(folder)):
        with contextlib.suppress(UserError, FileNotFoundError):
            return read_state(path)
    return None


def _unreadable(path: Path, error: BaseException) -> UserError:
    return UserError(f"cannot read {path}, which is left as it is: run again when it can be [{one_line(error)}]")


def _check_readable(path: Path, causes: list[BaseException]) -> None:
    """Raises if the fault is the disk's, the memory's or a permission's. safetensors hides those, so this reads too."""
    for cause in causes:
        if isinstance(cause, MemoryError) or (isinstance(cause, OSError) and cause.errno not in (None, errno.ENOENT)):
            raise _unreadable(path, cause)
    rank, size = ranks.position()
    try:
        for name in sorted(os.listdir(path))[rank::size]:
            with open(path / name, "rb") as file:
                while file.read(1 << 24):
                    pass
    except OSError as error:
        raise _unreadable(path, error) from error


class Checkpoints:
    """A run's checkpoints. `folder/step_N/` holds each rank's safetensors files and state.json.

    torch.distributed.checkpoint reads them onto any number of ranks. Its own writer would hold three copies.

    identity: what a run must share with a checkpoint to resume from it.
    """

    def __init__(self, folder: Path, mesh: DeviceMesh, identity: dict[str, Any], keep: int) -> None:
        self.folder, self.mesh, self.identity, self.keep = folder, mesh, identity, keep
        self._group = dist.new_group(backend="gloo")  # the background's collectives must not mix with training's
        self._pool = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._in_background = True
        self._replica = mesh.get_local_rank("replicate") if mesh.ndim > 1 else 0

    def _checksum(self, state: dict[str, Tensor]) -> tuple[int, bool]:
        """Returns the sum of all bit patterns, which no sharding changes, and whether every value is finite."""
        shards = [local(tensor) for tensor in state.values()]
        sums = torch.stack([torch.stack([s.view(torch.int32).sum(), (~s.isfinite()).sum()]) for s in shards]).sum(0)
        sums = sums.cpu() * (self._replica == 0)
        dist.all_reduce(sums)
        return int(sums[0]), not sums[1]

    def _own_share(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors whose rows this rank writes. Replicas hold the same rows, so they take turns."""
        replicas = self.mesh.size() // self.mesh.shape[-1]
        turns = list(state.items())[self._replica :: replicas]
        return {name: tensor for name, tensor in turns if len(local(tensor))}

    def check_memory(self, state: dict[str, Tensor]) -> None:
        """Finds out whether each node has room for a copy of its ranks' state. If one has not, saves will block."""
        own = sum(local(tensor).nbytes for tensor in self._own_share(state).values())
        everyone = ranks.gather((socket.gethostname(), own, devices.free_memory()))
        for node, free in {node: free for node, _, free in everyone}.items():
            needed = sum(size for where, size, _ in everyone if where == node)
            if needed > COPY_SHARE * free:
                sizes = f"{needed / 2**30:,.1f} GiB of host memory, and {node} has {free / 2**30:,.1f} free"
                log(f"training will wait while each checkpoint is written, since a copy would take {sizes}")
                self._in_background = False
                return

    def _write_files(self, draft: Path, pieces: dict[str, tuple[int, Tensor]]) -> None:
        """Writes this rank's pieces, and pops each to free it. It fails on all ranks or on none."""
        failure = ""
        try:
            draft.mkdir(parents=True, exist_ok=True)
            files = group_into_files({name: rows.nbytes for name, (_, rows) in pieces.items()}) if pieces else []
            for i, names in enumerate(files, start=1):
                file = f"shard-{dist.get_rank() + 1:05d}-model-{i:05d}-of-{len(files):05d}.safetensors"
                write_rows(draft / file, {name: pieces.pop(name) for name in names})
        except Exception as error:
            failure = one_line(error)
        failures = [""] * dist.get_world_size()
        dist.all_gather_object(failures, failure, group=self._group)
        for cause in filter(None, failures):
            raise UserError(f"cannot write a checkpoint in {self.folder} ({cause}): fix that and run again")

    def save(self, step: int, state: dict[str, Tensor], extra: dict[str, Any]) -> None:
        """Saves a checkpoint. Returns once the state is copied to the host or, without room for that, is written."""
        self.wait()
        checksum, finite = self._checksum(state)
        if not finite:
            raise UserError(
                f"the weights are not finite at step {step}, so nothing was saved: lower --lr and run again"
            )
        draft = self.folder / ".draft"
        if is_main():
            shutil.rmtree(draft, ignore_errors=True)
        ranks.barrier()
        pieces = {
            name: (first_row(tensor), local(tensor).to("cpu", copy=True) if self._in_background else local(tensor))
            for name, tensor in self._own_share(state).items()
        }
        record = {"format_version": FORMAT_VERSION, "step": step, "checksum": checksum, "identity": self.identity}

        def write() -> None:
            self._write_files(draft, pieces)
            if is_main():
                write_json(draft / "state.json", record | extra)
                draft.rename(self.folder / f"step_{step:09d}")
                for old in filter(_is_only_ours, _saved(self.folder)[: -self.keep]):
                    shutil.rmtree(old.rename(draft))  # renamed first, so it is never half-deleted under its own name

        self._writing = self._pool.submit(write)
        if not self._in_background:
            self.wait()

    def wait(self, block: bool = True) -> None:
        """Waits for the background write if `block`, and raises what went wrong in it."""
        if self._writing and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def _candidates(self, last: int | None) -> list[Path]:
        """Returns the checkpoints to try, newest first. If the run is past step `last`, only that step's will do."""
        saved = _saved(self.folder)
        if last is None or not saved or _step(saved[-1]) <= last:
            return saved[::-1]
        steps = [_step(path) for path in saved]
        if last not in steps:
            ranks.on_rank_zero(lambda: self._read_record(saved[-1], new_data=True))  # it may not be this run at all
            cure = f"give one of its checkpoints' steps ({', '.join(map(str, steps))}), or more"
            raise UserError(f"this run is past --steps {last}: {cure}")
        return [saved[steps.index(last)]]

    def restore(
        self, state: dict[str, Tensor], last: int | None = None, new_data: bool = False
    ) -> dict[str, Any] | None:
        """Fills `state` from the newest sound checkpoint and returns its record; None if there are none.

        last: the step at which the run is to end. new_data: the data and the batch may have changed.
        """
        candidates = self._candidates(last)
        damaged: list[Path] = []
        for path in candidates:
            record, problem = self._load(path, state, new_data)
            if problem:  # it is tried twice, since a passing failure is no damage
                record, problem = self._load(path, state, new_data)
            if problem:
                warn(f"{path} is damaged ({problem})")
                damaged.append(path)
                continue
            ranks.barrier()
            for bad in damaged if is_main() else ():  # set aside, or the same step could not be saved again
                places = (bad.with_suffix(".damaged" + "_" * n) for n in itertools.count())
                bad.rename(next(place for place in places if not place.exists()))
            return record
        if len(candidates) < len(_saved(self.folder)):
            raise UserError(f"the checkpoint of --steps {last} is damaged: give another's step")
        if candidates:
            raise UserError(f"every checkpoint in {self.folder} is damaged: restore one, or use another --out")
        return None

    def _read_record(self, path: Path, new_data: bool) -> tuple[dict[str, Any], str]:
        try:
            record = read_state(path)
            identity, _ = record["identity"], record["checksum"]
        except (UserError, FileNotFoundError, KeyError) as error:
            return {}, one_line(error)
        except OSError as error:
            raise _unreadable(path, error) from error
        check_version(record, FORMAT_VERSION, path)
        if "captions" in self.identity:  # older checkpoints don't record them
            identity.setdefault("captions", self.identity["captions"])
        changed = differences(identity, self.identity)
        other_data = identity.get("data") != self.identity.get("data")
        may_change = dict.fromkeys(["batch", "captions", *(["data", "val_samples"] if other_data else [])])
        if differences(identity | may_change, self.identity | may_change):
            raise UserError(f"{path} is from another run ({changed}): restore that, or use another --out")
        if changed and not new_data:
            cure = "pass --new-data to go on from its step with its optimizer state, or restore what has changed"
            raise UserError(f"{path} is from another run ({changed}): {cure}")
        return record, ""

    def _load(self, path: Path, state: dict[str, Tensor], new_data: bool) -> tuple[dict[str, Any], str]:
        """Fills `state` from a checkpoint. Returns its record, and what is wrong with it or an empty string."""
        record, problem = ranks.on_rank_zero(lambda: self._read_record(path, new_data))
        if problem:
            return {}, problem
        try:
            dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(path)), process_group=self._group)
        except dcp.CheckpointException as error:
            causes = [cause for cause, _ in error.failures.values()]
            ranks.all_or_raise(lambda: _check_readable(path, causes))
            return {}, one_line(causes[0])
        if self._checksum(state)[0] != record["checksum"]:
            ranks.all_or_raise(lambda: _check_readable(path, []))
            return {}, "its checksum differs"
        return record, ""
