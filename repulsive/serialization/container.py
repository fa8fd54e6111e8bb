"""The container of every saved model: one checksummed safetensors file, with JSON metadata."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

FilePath = str | os.PathLike[str]


class Saved(NamedTuple):
    """A file's content. ``version`` is that of its file type's format."""

    version: int
    description: dict[str, Any]
    tensors: dict[str, Tensor]


def write(
    path: FilePath,
    file_type: str,
    version: int,
    description: dict[str, Any],
    tensors: Mapping[str, Any],
) -> None:
    """Replace ``path`` atomically, so that a failure leaves any older file intact."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its directory does not exist")
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and (tensor.is_sparse or tensor.dtype == torch.complex128):
            raise ValueError(f"cannot save {name}: safetensors has no sparse or complex128 tensors")
    # Copies, since safetensors refuses tensors that share memory or are stored transposed.
    copies = {
        name: torch.as_tensor(t).detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, t in tensors.items()
    }
    text = json.dumps(description, default=lambda value: value.tolist())
    metadata = {"format": f"repulsive.{file_type}", "version": str(version), "description": text}
    metadata["checksum"] = _compute_checksum(metadata, copies)
    content = safetensors.torch.save(copies, metadata)
    with TemporaryDirectory(dir=target.parent) as directory:
        temporary_path = Path(directory, "file")
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def read(path: FilePath, file_type: str, max_version: int) -> Saved:
    """Read what :func:`write` stored, up to ``max_version``. Nothing in the file is executed."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a directory, but a saved {file_type} is one file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"repulsive.{file_type}":
                found = metadata.get("format", "unknown")
                raise ValueError(f"{path} is not a saved {file_type}: its format is {found}")
            # Copies, since the file is mapped into memory and may be overwritten later.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or not a saved {file_type}: {error}") from error
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > max_version:
        raise ValueError(
            f"{path} has format version {version}, newer than the {max_version} that this "
            "release reads. Upgrade repulsive."
        )
    if not _has_valid_checksum(metadata, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return Saved(int(version), json.loads(metadata["description"]), tensors)


def _has_valid_checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> bool:
    if "sha256" not in metadata:
        return metadata.pop("checksum", None) == _compute_checksum(metadata, tensors)
    # The regressor's version 1 held only floats, and hashed only the values and the description.
    floats = all(t.is_floating_point() for t in tensors.values())
    matches = metadata["sha256"] == _compute_digest(metadata.get("description", ""), tensors)
    return floats and matches and metadata.get("version") == "1"


def _compute_checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    layout = {name: [str(t.dtype), *t.shape] for name, t in tensors.items()}
    return _compute_digest(json.dumps([metadata, layout], sort_keys=True), tensors)


def _compute_digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
