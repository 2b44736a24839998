"""Stand-ins for the fused kernels of causal-conv1d 1.7, flash-linear-attention 0.6 and mamba-ssm 2.3.

Those need a GPU. Each stand-in has the real function's arguments and input checks, and computes its definition token
by token. Like the real one, it knows of a document's boundary only from `seq_idx` or `cu_seqlens`.
"""

import sys
from types import ModuleType

import torch
import torch.nn.functional as F

from samestep.models import hybrid


def causal_conv1d_fn(
    x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, final_states_out=None,
    activation=None,
):  # fmt: skip
    batch, channels, tokens = x.shape
    assert activation in (None, "silu", "swish") and initial_states is None and not return_final_states
    assert weight.shape[0] == channels and 2 <= weight.shape[1] <= 4
    if seq_idx is None:
        seq_idx = x.new_zeros(batch, tokens)
    else:
        assert x.stride(1) == 1 and channels % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0
        assert seq_idx.dtype == torch.int32 and seq_idx.shape == (batch, tokens)
    width = weight.shape[1]
    windows = F.pad(x, (width - 1, 0)).unfold(2, width, 1)
    in_document = F.pad(seq_idx, (width - 1, 0), value=-1).unfold(1, width, 1) == seq_idx[..., None]
    output = torch.einsum("bctw,cw->bct", windows * in_document[:, None], weight)
    output = output if bias is None else output + bias[:, None]
    return F.silu(output) if activation else output


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None,
):  # fmt: skip
    assert initial_state is None and not (output_final_state or use_beta_sigmoid_in_kernel or allow_neg_eigval)
    assert q.shape == k.shape and v.shape[2] % q.shape[2] == 0 and g.shape == beta.shape == v.shape[:3]
    starts = [0]
    if cu_seqlens is not None:
        assert len(q) == 1 and cu_seqlens.dtype == torch.int64 and cu_seqlens[-1] == q.shape[1]
        assert cu_seqlens_cpu is None or torch.equal(cu_seqlens_cpu, cu_seqlens)
        starts = cu_seqlens.tolist()
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q * (scale or q.shape[-1] ** -0.5), k))
    outputs = []
    steps = zip(*(x.unbind(1) for x in (q[..., None], k[..., None], v[..., None, :], g.exp(), beta)), strict=True)
    for token, (query, key, value, decay, rate) in enumerate(steps):
        if token in starts:
            state = torch.zeros_like(key * value)
        state = state * decay[..., None, None]
        state = state + key * (value - key.mT @ state) * rate[..., None, None]
        outputs.append((query * state).sum(-2))
    return torch.stack(outputs, dim=1), None


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None,
    dt_softplus=False, dt_limit=(0.0, float("inf")), return_final_states=False, return_varlen_states=False,
):  # fmt: skip
    """`cu_seqlens` only says which states to return, and does not separate documents."""
    assert z is None and initial_states is None and not (return_final_states or return_varlen_states)
    assert dt.shape == x.shape[:3] and A.shape == x.shape[2:3] and B.shape == C.shape
    assert seq_idx is None or seq_idx.shape == x.shape[:2]
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    decays = (dt * A).exp()
    if seq_idx is not None:
        decays = decays * (seq_idx == F.pad(seq_idx, (1, -1)))[..., None]
    B, C = (tensor.repeat_interleave(x.shape[2] // B.shape[2], dim=2)[..., None, :] for tensor in (B, C))
    state, outputs = 0, []
    for decay, update, read in zip(
        *(t.unbind(1) for t in (decays, (x * dt[..., None])[..., None] * B, C)), strict=True
    ):
        state = state * decay[..., None, None] + update
        outputs.append((state * read).sum(-1))
    return torch.stack(outputs, dim=1) + (0 if D is None else x * D[:, None])


KERNELS = {
    "causal_conv1d": causal_conv1d_fn,
    "fla.ops.gated_delta_rule": chunk_gated_delta_rule,
    "mamba_ssm.ops.triton.ssd_combined": mamba_chunk_scan_combined,
}


def install(patch, change=lambda kernel: kernel):
    """Makes the stand-ins, each passed through `change`, the installed packages. Returns the names that get called."""
    called = set()

    def recording(kernel):
        def run(*args, **kwargs):
            called.add(kernel.__name__)
            return change(kernel)(*args, **kwargs)

        return run

    for name, kernel in KERNELS.items():
        module = ModuleType(name)
        setattr(module, kernel.__name__, recording(kernel))
        patch.setitem(sys.modules, name, module)
    patch.setattr(hybrid, "is_available", lambda package, device: True)
    return called
