"""One method for each op. Arguments have the names of the op's inputs and parameters, which
docs/ops.md defines; one left as None takes the daemon's default."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._arrays import datatype_of
from ._calls import Steps, method
from ._codec import Input, Options, Reply, infer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Ops:
    @method
    def infer(
        self,
        op: str,
        inputs: Mapping[str, Input],
        parameters: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Any op, by name."""
        return infer(op, inputs, parameters or {}, options)

    @method
    def mla(
        self,
        q_nope: Input,
        q_pe: Input,
        *,
        sm_scale: float,
        causal: bool | None = None,
        sinks: Input = None,
        qo_indptr: Input = None,
        cache: str | None = None,
        layer: int | None = None,
        seq_ids: Input = None,
        start_pos: Input = None,
        steps: Input = None,
        epochs: Input = None,
        ckv: Input = None,
        kpe: Input = None,
        ckv_cache: Input = None,
        kpe_cache: Input = None,
        kv_indptr: Input = None,
        kv_indices: Input = None,
        kv_lens: Input = None,
        k_scale: float | None = None,
        topk_indices: Input = None,
        extra_indices: Input = None,
        extra_ckv_cache: Input = None,
        extra_kpe_cache: Input = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Multi-head latent attention over a daemon's cache or the caller's pages. Returns `o`."""
        inputs = dict(q_nope=q_nope, q_pe=q_pe, ckv=ckv, kpe=kpe, ckv_cache=ckv_cache, kpe_cache=kpe_cache)
        inputs.update(qo_indptr=qo_indptr, seq_ids=seq_ids, start_pos=start_pos, steps=steps, epochs=epochs)
        inputs.update(kv_indptr=kv_indptr, kv_indices=kv_indices, kv_lens=kv_lens, sinks=sinks)
        inputs.update(topk_indices=topk_indices, extra_indices=extra_indices)
        inputs.update(extra_ckv_cache=extra_ckv_cache, extra_kpe_cache=extra_kpe_cache)
        parameters = dict(sm_scale=sm_scale, causal=causal, cache=cache, layer=layer, k_scale=k_scale)
        return infer("mla", inputs, parameters, options)

    @method
    def mla_index(
        self,
        q: Input,
        weights: Input,
        *,
        topk: int,
        causal: bool | None = None,
        kv_last: Input = None,
        qo_indptr: Input = None,
        cache: str | None = None,
        layer: int | None = None,
        seq_ids: Input = None,
        start_pos: Input = None,
        steps: Input = None,
        epochs: Input = None,
        k: Input = None,
        k_cache: Input = None,
        kv_indptr: Input = None,
        kv_indices: Input = None,
        kv_lens: Input = None,
        k_scale: float | None = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """The best keys for each row, in a daemon's cache or the caller's pages. Returns `topk_indices`."""
        inputs = dict(q=q, weights=weights, k=k, k_cache=k_cache, kv_last=kv_last)
        inputs.update(qo_indptr=qo_indptr, seq_ids=seq_ids, start_pos=start_pos, steps=steps, epochs=epochs)
        inputs.update(kv_indptr=kv_indptr, kv_indices=kv_indices, kv_lens=kv_lens)
        parameters = dict(topk=topk, causal=causal, cache=cache, layer=layer, k_scale=k_scale)
        return infer("mla_index", inputs, parameters, options)

    @method
    def paged_attention(
        self,
        q: Input,
        *,
        sm_scale: float | None = None,
        causal: bool | None = None,
        window_left: int | None = None,
        logits_soft_cap: float | None = None,
        sinks: Input = None,
        kv_first: Input = None,
        kv_last: Input = None,
        qo_indptr: Input = None,
        cache: str | None = None,
        layer: int | None = None,
        seq_ids: Input = None,
        start_pos: Input = None,
        steps: Input = None,
        epochs: Input = None,
        k: Input = None,
        v: Input = None,
        k_cache: Input = None,
        v_cache: Input = None,
        kv_indptr: Input = None,
        kv_indices: Input = None,
        kv_lens: Input = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Grouped-query attention over a daemon's cache or the caller's pages. Returns `o`."""
        inputs = dict(
            q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, sinks=sinks, kv_first=kv_first, kv_last=kv_last
        )
        inputs.update(qo_indptr=qo_indptr, seq_ids=seq_ids, start_pos=start_pos, steps=steps, epochs=epochs)
        inputs.update(kv_indptr=kv_indptr, kv_indices=kv_indices, kv_lens=kv_lens)
        parameters = dict(sm_scale=sm_scale, causal=causal, cache=cache, layer=layer)
        parameters.update(window_left=window_left, logits_soft_cap=logits_soft_cap)
        parameters.update(k_scale=k_scale, v_scale=v_scale)
        return infer("paged_attention", inputs, parameters, options)

    @method
    def kv_append(
        self,
        *,
        cache: str,
        seq_ids: Input,
        start_pos: Input,
        layer: int | None = None,
        steps: Input = None,
        epochs: Input = None,
        qo_indptr: Input = None,
        ckv: Input = None,
        kpe: Input = None,
        k: Input = None,
        v: Input = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Writes rows to a cache. Returns `kv_lens`."""
        inputs = dict(ckv=ckv, kpe=kpe, k=k, v=v)
        inputs.update(qo_indptr=qo_indptr, seq_ids=seq_ids, start_pos=start_pos, steps=steps, epochs=epochs)
        return infer("kv_append", inputs, dict(cache=cache, layer=layer), options)

    @method
    def prefill(
        self,
        q: Input,
        k: Input,
        v: Input,
        *,
        qo_indptr: Input = None,
        kv_indptr: Input = None,
        sm_scale: float | None = None,
        causal: bool | None = None,
        window_left: int | None = None,
        logits_soft_cap: float | None = None,
        sinks: Input = None,
        kv_first: Input = None,
        kv_last: Input = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Attention over a ragged batch, with no cache. Returns `o`."""
        inputs = dict(q=q, k=k, v=v, sinks=sinks, qo_indptr=qo_indptr, kv_indptr=kv_indptr)
        inputs.update(kv_first=kv_first, kv_last=kv_last)
        parameters = dict(sm_scale=sm_scale, causal=causal)
        parameters.update(window_left=window_left, logits_soft_cap=logits_soft_cap)
        return infer("prefill", inputs, parameters, options)

    @method
    def merge_states(self, o_parts: Input, lse_parts: Input, **options: Unpack[Options]) -> Steps[Reply]:
        """Joins attention over the parts of a context. Returns `o` and `lse`."""
        return infer("merge_states", dict(o_parts=o_parts, lse_parts=lse_parts), {}, options)

    @method
    def grouped_gemm(
        self,
        x: Input,
        w: Input,
        seg_indptr: Input,
        *,
        weight_indices: Input = None,
        x_scale: Input = None,
        w_scale: Input = None,
        out_datatype: Any = None,
        w_layout: str | None = None,
        fast_accum: bool | None = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Multiplies each segment of `x` by its own weights. Returns `y`."""
        inputs = dict(x=x, w=w, x_scale=x_scale, w_scale=w_scale)
        inputs.update(seg_indptr=seg_indptr, weight_indices=weight_indices)
        out_datatype = None if out_datatype is None else datatype_of(out_datatype)
        parameters = dict(out_datatype=out_datatype, w_layout=w_layout, fast_accum=fast_accum)
        return infer("grouped_gemm", inputs, parameters, options)

    @method
    def moe(
        self,
        x: Input,
        topk_ids: Input,
        topk_weights: Input,
        w_gate_up: Input,
        w_down: Input,
        *,
        w_gate_up_scale: Input = None,
        w_down_scale: Input = None,
        b_gate_up: Input = None,
        b_down: Input = None,
        weight_format: str | None = None,
        gate_interleaved: bool | None = None,
        activation_alpha: float | None = None,
        activation_limit: float | None = None,
        activation_offset: float | None = None,
        quantize_activations: bool | None = None,
        expert_offset: int | None = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """A mixture-of-experts feed-forward layer. Returns `y`."""
        inputs = dict(x=x, w_gate_up=w_gate_up, w_down=w_down, topk_ids=topk_ids, topk_weights=topk_weights)
        inputs.update(w_gate_up_scale=w_gate_up_scale, w_down_scale=w_down_scale)
        inputs.update(b_gate_up=b_gate_up, b_down=b_down)
        parameters = dict(
            weight_format=weight_format,
            gate_interleaved=gate_interleaved,
            activation_alpha=activation_alpha,
            activation_limit=activation_limit,
            activation_offset=activation_offset,
            quantize_activations=quantize_activations,
            expert_offset=expert_offset,
        )
        return infer("moe", inputs, parameters, options)

    @method
    def qkv_split(
        self,
        mixed_qkv: Input,
        *,
        num_q_heads: int,
        num_k_heads: int,
        num_v_heads: int,
        head_q: int,
        head_k: int,
        head_v: int,
        transposed: bool | None = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Splits fused rows. Returns `q`, `k` and `v`."""
        heads = dict(num_q_heads=num_q_heads, num_k_heads=num_k_heads, num_v_heads=num_v_heads)
        parameters = dict(heads, head_q=head_q, head_k=head_k, head_v=head_v, transposed=transposed)
        return infer("qkv_split", dict(mixed_qkv=mixed_qkv), parameters, options)

    @method
    def gated_delta(
        self,
        mixed_qkv: Input,
        a: Input,
        b: Input,
        conv_weight: Input,
        a_log: Input,
        dt_bias: Input,
        *,
        decay_lower_bound: float | None = None,
        qo_indptr: Input = None,
        cache: str | None = None,
        layer: int | None = None,
        seq_ids: Input = None,
        start_pos: Input = None,
        steps: Input = None,
        epochs: Input = None,
        num_k_heads: int | None = None,
        head_dim_k: int | None = None,
        state: Input = None,
        conv_state: Input = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """The gated delta rule, on a daemon's cache or the caller's states. Returns `o`.

        `state` and the output `final_state` are [sequences, value heads, head_dim_k, head_dim_v].
        """
        inputs = dict(mixed_qkv=mixed_qkv, a=a, b=b, conv_weight=conv_weight, a_log=a_log, dt_bias=dt_bias)
        inputs.update(qo_indptr=qo_indptr, seq_ids=seq_ids, start_pos=start_pos, steps=steps, epochs=epochs)
        inputs.update(state=state, conv_state=conv_state)
        parameters = dict(cache=cache, layer=layer, decay_lower_bound=decay_lower_bound)
        parameters.update(num_k_heads=num_k_heads, head_dim_k=head_dim_k)
        return infer("gated_delta", inputs, parameters, options)

    @method
    def fmha_fwd(
        self,
        qkv: Input,
        cu_seqlens: Input,
        *,
        sm_scale: float | None = None,
        causal: bool | None = None,
        p_dropout: float | None = None,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Packed attention with dropout. Returns `o` and `lse`."""
        parameters = dict(sm_scale=sm_scale, causal=causal, p_dropout=p_dropout, seed=seed)
        return infer("fmha_fwd", dict(qkv=qkv, cu_seqlens=cu_seqlens), parameters, options)

    @method
    def fmha_bwd(
        self,
        qkv: Input,
        cu_seqlens: Input,
        o: Input,
        lse: Input,
        do: Input,
        *,
        sm_scale: float | None = None,
        causal: bool | None = None,
        p_dropout: float | None = None,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """The gradient of `fmha_fwd`, given the same parameters. Returns `dqkv`."""
        parameters = dict(sm_scale=sm_scale, causal=causal, p_dropout=p_dropout, seed=seed)
        return infer(
            "fmha_bwd", dict(qkv=qkv, o=o, lse=lse, do=do, cu_seqlens=cu_seqlens), parameters, options
        )
