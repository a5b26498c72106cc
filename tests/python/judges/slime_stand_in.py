"""The names that reloom.slime hooks, calling each other as they do in slime 624b824.

slime is not on PyPI. Gathering is left out: a test gives the tensors that it would produce.
"""

import types

import torch

BACKEND = "slime.backends.megatron_utils."
UPDATES = BACKEND + "update_weight."


def _unsupported(args, model_name, name, param):
    raise ValueError(f"Unsupported model: {model_name}")


class Slime:
    """`modules` belong in sys.modules. A stream is a list of (name, tensor)."""

    def __init__(self, per_chunk=7):
        converter = types.SimpleNamespace(_convert_to_hf_core=_unsupported)
        buffers = {}

        def convert(stream):
            for start in range(0, len(stream), per_chunk):
                chunk = []
                for name, tensor in stream[start : start + per_chunk]:
                    key = (tensor.shape, tensor.dtype)
                    buffer = buffers.setdefault(key, torch.empty_like(tensor)).copy_(tensor)
                    name = "module.module." + name
                    chunk += converter._convert_to_hf_core(None, "gptossconfig", name, buffer)
                    buffer.fill_(torch.nan)
                yield chunk

        class HfWeightIteratorDirect:
            def get_hf_weight_chunks(self, megatron_local_weights, progress_desc=""):
                yield from convert(megatron_local_weights)

        class UpdateWeightFromDistributed(types.SimpleNamespace):
            def _iter_non_expert_chunks(self):
                yield from convert([item for item in self.stream if ".experts." not in item[0]])

            def _iter_expert_chunks(self):
                yield from convert([item for item in self.stream if ".experts." in item[0]])

        self._iterator, self._updater = HfWeightIteratorDirect, UpdateWeightFromDistributed
        self.modules = {
            "slime.utils.distributed_utils": types.SimpleNamespace(get_gloo_group=lambda: None),
            BACKEND + "megatron_to_hf": converter,
            BACKEND + "hf_to_megatron": types.SimpleNamespace(_LOADERS={}),
            UPDATES + "update_weight_from_tensor": types.SimpleNamespace(
                configure_expert_routing=lambda **options: (["dense"], ["routes"])
            ),
            UPDATES + "hf_weight_iterator_direct": types.SimpleNamespace(
                HfWeightIteratorDirect=HfWeightIteratorDirect
            ),
            UPDATES + "update_weight_from_distributed": types.SimpleNamespace(
                UpdateWeightFromDistributed=UpdateWeightFromDistributed
            ),
        }

    def colocated(self, stream):
        """The chunks of --colocate and of --save-hf."""
        return self._iterator().get_hf_weight_chunks(stream, progress_desc="")

    def broadcast(self, stream, buffer_size=1 << 29):
        """The chunks that the sender of a pipeline stage broadcasts."""
        args = types.SimpleNamespace(update_weight_buffer_size=buffer_size)
        updater = self._updater(args=args, stream=stream)
        yield from updater._iter_non_expert_chunks()
        yield from updater._iter_expert_chunks()

    def load(self, path, model_type, names):
        loader = self.modules[BACKEND + "hf_to_megatron"]._LOADERS[model_type]
        reader = types.SimpleNamespace(path=path)
        return {name: loader("module.module." + name, reader, None) for name in names}
