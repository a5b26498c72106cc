"""Lets torchtitan run without a GPU. Import this first.

The patches replace kernels, the device and the data loader. Models, sharding, the optimizer and
saving stay torchtitan's own.
"""

# ruff: noqa: E402

import logging
import os
import sys
import warnings
from unittest import mock

os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
_UNUSED = ("grain", "grain.python", "datasets", "datasets.distributed", "torch.utils.tensorboard")
sys.modules.update({name: mock.MagicMock() for name in _UNUSED})

import torch
from torchtitan.tools import utils

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
torch.set_num_threads(1)  # The ranks outnumber the cores, and a thread pool does not survive fork.
utils.device_type = "cpu"
utils.device_module = mock.MagicMock()
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan.models.common import attn_gym

for _name, _module in attn_gym._EXPORTS.items():
    if _module.startswith("attn_gym.linear"):  # These need CUDA even to be imported.
        setattr(attn_gym, _name, attn_gym._MissingKernel)

from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_mask
from torchtitan import training_engine
from torchtitan.models.common.attention import attention, gdn
from torchtitan.models.common.linear.linear import GroupedLinear

del sys.modules["datasets"]  # transformers has to miss it.


def _attend(q, k, v, allowed, scale, out_transform):
    """Each of q, k and v is [token, head, value]."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    scores = torch.einsum("thd,shd->ths", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = scores.masked_fill(~allowed[:, None], -torch.inf)
    out = torch.einsum("ths,shd->thd", scores.softmax(-1), v)
    return out_transform(out, scores.logsumexp(-1)) if out_transform else out


def _causal_attention(self, q_THK, k_THK, v_THV, *, scale=None, out_transform=None, **_):
    allowed = torch.ones(len(q_THK), len(k_THK), dtype=torch.bool).tril()
    if self.window_size[0] >= 0:
        allowed = allowed.triu(-self.window_size[0])
    return _attend(q_THK, k_THK, v_THV, allowed, scale, out_transform)


def _masked_attention(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **_):
    allowed = create_mask(attention_metadata.mask_mod, 1, 1, len(q_THK), len(k_THK), "cpu")
    self._process_aux(mock.Mock(max_scores=torch.ones(1, q_THK.shape[1], 1)))  # For Kimi's clip.
    return _attend(q_THK, k_THK, v_THV, allowed[0, 0], scale, None)


def _delta_rule(self, xq_THK, xk_THK, xv_THV, g_TH, beta_TH, **_):
    v, decay, beta = xv_THV, g_TH, beta_TH
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (xq_THK, xk_THK))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    state, outs = q.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for token in range(len(q)):
        state = state * decay[token].exp()[:, None, None]
        error = (v[token] - torch.einsum("hk,hkv->hv", k[token], state)) * beta[token][:, None]
        state = state + torch.einsum("hk,hv->hkv", k[token], error)
        outs.append(torch.einsum("hk,hkv->hv", q[token], state) * q.shape[-1] ** -0.5)
    return torch.stack(outs)


def _grouped_product(self, *, input_RI, weight_EOI, offsets_E):
    *groups, unused = input_RI.tensor_split(offsets_E.tolist())
    products = [rows @ weight.T for rows, weight in zip(groups, weight_EOI, strict=True)]
    return torch.cat([*products, unused.new_zeros(len(unused), weight_EOI.shape[1])])


def _sum_gradients(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
    """gloo has no sum that multiplies first."""
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


def _exchange(outputs, inputs, group):
    """gloo's takes only tensors of one size."""
    sent = [None] * group.size()
    torch.distributed.all_gather_object(sent, [each.detach().clone() for each in inputs], group)
    for output, parts in zip(outputs, sent, strict=True):
        output.copy_(parts[group.rank()])


torch.distributed.all_to_all = _exchange
attention.VarlenInnerAttention.forward = _causal_attention
attention.FlexInnerAttention.forward = _masked_attention
gdn.GDNKernel.forward = _delta_rule
gdn.require_attn_gym = lambda *kernels: None
GroupedLinear._grouped_mm = _grouped_product
FSDPModule.set_gradient_divide_factor = _sum_gradients
training_engine.build_device_memory_monitor = mock.MagicMock()


def keep_full_precision():
    """In a rank's process: the experts' kernel takes bf16, and its stand-in need not."""
    torch.Tensor.bfloat16 = lambda tensor: tensor
