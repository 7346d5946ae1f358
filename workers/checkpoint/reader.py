"""Read a torch distributed checkpoint that may be damaged, or come from someone else.

torch's own reader unpickles the index and every item that is no tensor, follows any path in the
index, and ignores the checksums that it has written.
"""

import functools
import io
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata

from config.errors import first_line
from tandem_internal.safe_pickle import load_pickle

INDEX = ".metadata"
INDEX_CLASSES: tuple[Any, ...] = (
    metadata.Metadata,
    metadata.MetadataIndex,
    metadata.StorageMeta,
    metadata.TensorStorageMetadata,
    metadata.ChunkStorageMetadata,
    metadata.TensorProperties,
    metadata._MEM_FORMAT_ENCODING,
    filesystem._StorageInfo,
    torch.serialization._get_layout,
    torch.Size,
)
IN_AN_INDEX = {
    **{(kind.__module__, kind.__name__): kind for kind in INDEX_CLASSES},
    **{
        ("torch", name): value
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype)
    },
    # The index records the folder that it was written to. Python 3.13 has moved that class.
    **{(module, "PosixPath"): PurePosixPath for module in ("pathlib", "pathlib._local")},
}


class ShardReader(dcp.FileSystemReader):
    """A storage reader for `dcp.load` that accepts only intact tensors. Others raise OSError."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> metadata.Metadata:
        return self._index

    @functools.cached_property
    def _index(self) -> metadata.Metadata:
        file = Path(self.path, INDEX)
        content = file.read_bytes()
        try:
            index = load_pickle(content, lambda module, name: IN_AN_INDEX.get((module, name)))
            _require_local_tensors(index)
        except Exception as error:  # A damaged pickle can raise anything.
            raise OSError(
                f"{file} is damaged or was not written by Tandem: {first_line(error)}"
            ) from None
        return index

    def _slice_file(self, file: Any, sinfo: Any) -> IO[bytes]:
        """Return a stored tensor, which is a zip archive, once it matches its checksums."""
        file.seek(sinfo.offset)
        stored = io.BytesIO(file.read(sinfo.length))
        try:
            with zipfile.ZipFile(stored) as archive:
                is_intact = archive.testzip() is None
        except Exception:  # So can a damaged archive.
            is_intact = False
        if not is_intact:
            raise OSError(
                f"{file.name} is corrupted: the tensor at byte {sinfo.offset:,} fails its checksum"
            )
        stored.seek(0)
        return stored


def _require_local_tensors(index: metadata.Metadata) -> None:
    for key, item in index.state_dict_metadata.items():
        if not isinstance(item, metadata.TensorStorageMetadata):
            raise ValueError(f"{key} is no tensor")
    for place in index.storage_data.values():
        if Path(place.relative_path).name != place.relative_path:
            raise ValueError(f"{place.relative_path} is outside its folder")
        if place.transform_descriptors:
            raise ValueError(f"{place.relative_path} is encoded with {place.transform_descriptors}")
