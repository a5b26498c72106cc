"""Plain torch in place of the CUDA kernels of Transformer Engine and mamba_ssm.

Each class has its original's parameters and takes its arguments. Megatron's own wrappers subclass
them, so specs, sharding and keys are the stock ones.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F


def _parameter(*shape, dtype, split=None):
    """`split` is the axis that tensor parallelism divides."""
    parameter = torch.nn.Parameter(torch.empty(shape, dtype=dtype))
    if split is not None:
        vars(parameter).update(tensor_model_parallel=True, partition_dim=split, partition_stride=1)
    return parameter


def _normalized(x, weight, bias, eps, zero_centered):
    wide, weight = x.float(), weight.float() + int(zero_centered)
    if bias is None:
        return F.rms_norm(wide, weight.shape, weight, eps).to(x.dtype)
    return F.layer_norm(wide, weight.shape, weight, bias.float(), eps).to(x.dtype)


class _EngineModule(torch.nn.Module):
    """Without FP8, its extra state is an empty tensor."""

    def __init__(self):
        super().__init__()
        self.fp8 = self.fp8_calibration = self.primary_weights_in_fp8 = False
        self.fp8_meta = {"fp8_checkpoint": False}

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        assert state is None or len(state) == 0

    def init_fp8_metadata(self, num_gemms=1):
        pass


class RMSNorm(_EngineModule):
    def __init__(self, normalized_shape, eps, *, zero_centered_gamma, params_dtype, **_):
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.weight = _parameter(normalized_shape, dtype=params_dtype)

    def forward(self, x):
        bias = getattr(self, "bias", None)
        return _normalized(x, self.weight, bias, self.eps, self.zero_centered_gamma)


class LayerNorm(RMSNorm):
    def __init__(self, normalized_shape, eps, **options):
        super().__init__(normalized_shape, eps, **options)
        self.bias = _parameter(normalized_shape, dtype=self.weight.dtype)


class _Projection(_EngineModule):
    def __init__(self, suffixes, *, in_features, out_features, parallel_mode, tp_size, **options):
        super().__init__()
        self.parallel_mode, self.tp_size, self.tp_group = (
            parallel_mode,
            tp_size,
            options["tp_group"],
        )
        self.sequence_parallel = options["sequence_parallel"] and tp_size > 1
        self.use_bias, self.return_bias = options["bias"], options["return_bias"]
        axis, dtype = {"column": 0, "row": 1, None: None}[parallel_mode], options["params_dtype"]
        shape = [out_features, in_features]
        if axis is not None:
            assert shape[axis] % tp_size == 0
            shape[axis] //= tp_size
        self.out_features, self.in_features = shape
        for suffix in suffixes:
            setattr(self, f"weight{suffix}", _parameter(*shape, dtype=dtype, split=axis))
            bias = _parameter(shape[0], dtype=dtype, split=0 if axis == 0 else None)
            setattr(self, f"bias{suffix}", bias if self.use_bias else torch.empty(0, dtype=dtype))

    def _gathered(self, x):
        if self.parallel_mode != "column" or not self.sequence_parallel:
            return x
        shares = [torch.empty(x.shape, dtype=x.dtype) for _ in range(self.tp_size)]
        dist.all_gather(shares, x.contiguous(), self.tp_group)
        return torch.cat(shares)

    def _project(self, x):
        y = F.linear(self._gathered(x), self.weight)
        if self.parallel_mode == "row" and self.tp_size > 1:
            dist.all_reduce(y, group=self.tp_group)
            if self.sequence_parallel:
                y = y.tensor_split(self.tp_size)[self.tp_group.rank()].clone()
        if self.return_bias:
            return y, self.bias
        return y + self.bias if self.use_bias else y


class Linear(_Projection):
    def __init__(self, **options):
        super().__init__([""], **options)

    def forward(self, x, is_first_microbatch=None):
        return self._project(x)


class LayerNormLinear(_Projection):
    return_layernorm_output = return_layernorm_output_gathered = False  # An adapter sets these.

    def __init__(self, *, eps, normalization, zero_centered_gamma, **options):
        super().__init__([""], **options)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.normalization, dtype = normalization, self.weight.dtype
        self.layer_norm_weight = _parameter(self.in_features, dtype=dtype)
        centres = normalization == "LayerNorm"
        self.layer_norm_bias = _parameter(self.in_features, dtype=dtype) if centres else None

    def forward(self, x, is_first_microbatch=None):
        weight, bias = self.layer_norm_weight, self.layer_norm_bias
        x = _normalized(x, weight, bias, self.eps, self.zero_centered_gamma)
        y = self._project(x)
        if not self.return_layernorm_output:
            return y
        x = self._gathered(x) if self.return_layernorm_output_gathered else x
        return (*y, x) if self.return_bias else (y, x)


class GroupedLinear(_Projection):
    single_grouped_weight = single_grouped_bias = False

    def __init__(self, *, num_gemms, **options):
        super().__init__(range(num_gemms), **options)
        assert self.tp_size == 1, "Megatron shares experts among ranks itself"
        self.num_gemms = num_gemms

    def forward(self, x, m_splits, is_first_microbatch=None):
        weights, biases = (
            [getattr(self, f"{name}{n}") for n in range(self.num_gemms)]
            for name in ("weight", "bias")
        )
        adds = self.use_bias and not self.return_bias
        groups = zip(x.split(list(map(int, m_splits))), weights, biases, strict=True)
        y = torch.cat(
            [F.linear(rows, weight, bias if adds else None) for rows, weight, bias in groups]
        )
        return (y, biases) if self.return_bias else y


class DotProductAttention(_EngineModule):
    cp_group = cp_global_ranks = cp_comm_type = None

    def __init__(
        self,
        *,
        num_attention_heads,
        kv_channels,
        tp_size,
        attn_mask_type,
        softmax_scale=None,
        window_size=None,
        softmax_type="vanilla",
        softcap=None,
        **_,
    ):
        super().__init__()
        widths = kv_channels if isinstance(kv_channels, tuple) else (kv_channels, kv_channels)
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = widths
        self.softmax_scale = softmax_scale or widths[0] ** -0.5
        self.attn_mask_type, self.window_size, self.softcap = attn_mask_type, window_size, softcap
        heads = num_attention_heads // tp_size
        self.softmax_offset = {
            "vanilla": None,
            "off-by-one": torch.zeros(heads),
            "learnable": _parameter(heads, dtype=torch.float32),
        }[softmax_type]

    def set_context_parallel_group(self, group, *_, **__):
        assert group is None

    def forward(
        self,
        query,
        key,
        value,
        attention_mask,
        attn_mask_type,
        core_attention_bias_type="no_bias",
        core_attention_bias=None,
    ):
        """On [token, sequence, head, width]."""
        assert attn_mask_type in ("causal", "no_mask", "arbitrary"), attn_mask_type
        assert key.shape[-1] == self.hidden_size_per_attention_head_k
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
        scores = torch.einsum("qbhw,kbhw->bhqk", query, key).float() * self.softmax_scale
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if core_attention_bias_type == "post_scale_bias":
            scores = scores + core_attention_bias

        age = torch.arange(len(query))[:, None] - torch.arange(len(key))
        hidden = (age < 0) & (attn_mask_type == "causal")
        for reach, distance in zip(self.window_size or (-1, -1), (age, -age), strict=True):
            hidden = hidden | ((distance > reach) & (reach != -1))
        if attn_mask_type == "arbitrary":
            hidden = hidden | attention_mask
        scores = scores.masked_fill(hidden, -math.inf)

        total = scores.logsumexp(-1, keepdim=True)
        if self.softmax_offset is not None:
            total = total.logaddexp(self.softmax_offset.view(-1, 1, 1))
        shares = (scores - total).exp().to(value.dtype)
        return torch.einsum("bhqk,kbhw->qbhw", shares, value).flatten(2).contiguous()


class SplitAlongDim:
    @staticmethod
    def apply(tensor, axis, sizes):
        return (
            tensor.tensor_split(sizes, axis)
            if isinstance(sizes, int)
            else tensor.split(sizes, axis)
        )


class GatedRMSNorm(torch.nn.Module):
    def __init__(self, width, eps, group_size, norm_before_gate, device, dtype):
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = _parameter(width, dtype=dtype)

    def forward(self, x, z):
        before, after = (1, F.silu(z)) if self.norm_before_gate else (F.silu(z), 1)
        groups = (x * before).reshape(-1, self.group_size)
        scales = (groups.square().mean(1, keepdim=True) + self.eps).rsqrt()
        return (groups * scales).view(x.shape) * self.weight * after


def mamba_scan(x, dt, A, B, C, chunk_size, *, D, z, dt_bias, dt_softplus, **states):
    """Mamba-2 as attention whose weights decay. x is [batch, token, head, width]."""
    assert z is None and dt_softplus and not any(states.values())
    steps = F.softplus(dt + dt_bias).double()
    spent = (steps * A).cumsum(1)
    future = torch.arange(x.shape[1])[:, None] < torch.arange(x.shape[1])
    decay = (spent[:, :, None] - spent[:, None]).masked_fill(future[..., None], -math.inf).exp()
    match = torch.einsum("bqgn,bkgn->bqkg", C, B).repeat_interleave(x.shape[2] // B.shape[2], 3)
    weights = (match * decay * steps[:, None]).to(x.dtype)
    return torch.einsum("bqkh,bkhw->bqhw", weights, x) + D.view(x.shape[2], -1) * x
