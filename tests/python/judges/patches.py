"""Later versions of a checkpoint, made by torch, and the parts of a patch's file."""

import struct
import zlib

import torch

from judges import folders
from judges.tensors import read_tensors

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
HEADER = struct.Struct("<8sIIQQQQIII")
ENTRY = struct.Struct("<QQQII")


def stepped(tensor, share, generator):
    """With that share of its values one step up or down."""
    words = tensor.contiguous().view(_INTEGERS[tensor.element_size()])
    moves = torch.rand(words.shape, generator=generator) < share
    signs = torch.randint(2, words.shape, generator=generator) * 2 - 1
    return (words + (signs * (moves & (tensor != 0))).to(words.dtype)).view(tensor.dtype)


def trained(source, folder, share=0.01, seed=0, change=None):
    """A copy of a Hugging Face folder, whose floats have taken a step."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: stepped(tensor, share, generator) if tensor.is_floating_point() else tensor
        for name, tensor in read_tensors(source).items()
    }
    if change:
        change(tensors)
    folders.write_shards(folders.copy(source, folder), tensors)
    return folder


def count_changes(old, new):
    old, new = read_tensors(old), read_tensors(new)
    words = {name: _INTEGERS[tensor.element_size()] for name, tensor in new.items()}
    return sum(int((old[n].view(kind) != new[n].view(kind)).sum()) for n, kind in words.items())


def parse(content):
    """As docs/patches.md defines it: the header's fields, and each series with its entries."""
    header = HEADER.unpack_from(content)
    at, end = HEADER.size + 1, HEADER.size + header[2]

    def text():
        nonlocal at
        start = at + 2
        at = start + struct.unpack_from("<H", content, at)[0]
        return content[start:at].decode()

    text()
    series, table = [], end
    while at < end:
        start = at
        kind, _, _, width, _, page, size = struct.unpack_from("<BBBBIIQ", content, at)
        at += 20
        name, shape, form = text(), text(), text()
        pages = -(-size // page)
        entries = [ENTRY.unpack_from(content, table + ENTRY.size * n) for n in range(pages)]
        table += ENTRY.size * pages
        series.append(
            {"kind": kind, "name": name, "shape": shape, "form": form, "width": width}
            | {"page": page, "entries": entries, "key": zlib.crc32(content[start:at])}
        )
    return header, series
