"""Lets vLLM's own wheel, which has only CUDA kernels, serve on a CPU.

vLLM has a CPU model runner for machines without Triton. This module selects it, and supplies in plain PyTorch the
compiled kernels that it calls, for greedy sampling without draft tokens. All else is vLLM's: the server, the
scheduler, the block pool, the KV tensors and the connector plumbing. It is slow, so timings mean nothing.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        pass


def rows(idx_mapping, query_start_loc):
    """For each request: its row in the batch, its row in the runner's state, and its tokens in the batch."""
    starts = query_start_loc.tolist()
    return [(row, state, starts[row], starts[row + 1]) for row, state in enumerate(idx_mapping.tolist())]


def prepare_prefill_inputs_cpu(input_ids, _next, idx_mapping, query_start_loc, all_token_ids, prefill_len, computed):
    for _, state, start, end in rows(idx_mapping, query_start_loc):
        if computed[state] < prefill_len[state]:
            input_ids[start:end] = all_token_ids[state, computed[state] : computed[state] + end - start]


def prepare_pos_seq_lens_cpu(idx_mapping, query_start_loc, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, state, start, end in rows(idx_mapping, query_start_loc):
        seq_lens[row] = computed[state] + end - start
        positions[start:end] = torch.arange(computed[state], seq_lens[row])


def combine_sampled_and_draft_tokens_cpu(input_ids, idx_mapping, sampled, query_start_loc, seq_lens, prefill_len, *_):
    for row, state, _start, end in rows(idx_mapping, query_start_loc):
        if seq_lens[row] > prefill_len[state]:
            input_ids[end - 1] = sampled[state].item()
    return query_start_loc[1 : len(idx_mapping) + 1].long() - 1


def post_update_cpu(idx_mapping, computed, last, _bins, sampled, counts, _rejected, query_start_loc, all_ids, lengths):
    for row, state, start, end in rows(idx_mapping, query_start_loc):
        computed[state] += end - start
        if counts[row] > 0:
            last[state] = all_ids[state, lengths[state]] = sampled[row, 0]
            lengths[state] += 1


def gather_block_table_cpu(table, output, idx_mapping, block_counts, _rows):
    for row, state in enumerate(idx_mapping.tolist()):
        output[row, : block_counts[state]] = table[state, : block_counts[state]]


def compute_slot_mapping_cpu(table, slots, idx_mapping, query_start_loc, positions, block_size, _enabled, padding):
    slots.fill_(padding)
    for _, state, start, end in rows(idx_mapping, query_start_loc):
        own = positions[start:end]
        slots[start:end] = table[state, own // block_size] * block_size + own % block_size


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(dim=-1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    used = torch.nonzero(slots >= 0)[:, 0]
    block, offset = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    key_cache[block, :, offset] = key[used]
    value_cache[block, :, offset] = value[used]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest):
    for row, _, start, end in rows(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[row])
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        if rest["sliding_window"] > 0:
            visible &= (
                torch.arange(length) > torch.arange(length - (end - start), length)[:, None] - rest["sliding_window"]
            )
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, visible, scale=rest["scale"], enable_gqa=True
        ).transpose(0, 1)


def causal_conv1d_update_cpu_vec(x, conv_state, weight, bias, activation, indices, *_):
    places = indices.flatten().long()
    window = torch.cat([conv_state[places], x[:, :, None]], dim=-1)
    conv_state[places] = window[:, :, 1:]
    result = (window * weight).sum(-1) + (0 if bias is None else bias)
    return torch.nn.functional.silu(result) if activation else result


def mamba_step(state, x, dt, decay, inward, outward):
    """One token of Mamba 2, for one request. `state` is [heads, head size, state size], with one group of B and C."""
    state.mul_(torch.exp(dt * decay)[:, None, None]).add_((dt[:, None] * x)[:, :, None] * inward[0])
    return state @ outward[0]


def mamba_chunk_scan_fwd_cpu(out, states, x, dt, decay, inward, outward, skip, _z, starts, chunk_states, chunk_starts):
    chunk_ending_at = {} if chunk_states is None else {end: i for i, end in enumerate(chunk_starts[1:].tolist())}
    for row, _, start, end in rows(torch.arange(len(states)), starts):
        for at in range(start, end):
            out[at] = mamba_step(states[row], x[at], dt[at], decay, inward[at], outward[at]) + skip[:, None] * x[at]
            if at + 1 in chunk_ending_at:
                chunk_states[chunk_ending_at[at + 1]] = states[row]


def selective_state_update_cpu(states, x, dt, decay, inward, outward, skip, _z, bias, _softplus, source, target, *rest):
    out, dt = rest[1], torch.nn.functional.softplus(dt + bias)
    target = source if target is None else target
    for row, (before, after) in enumerate(zip(source.flatten().tolist(), target.flatten().tolist(), strict=True)):
        states[after] = states[before]
        out[row] = (
            mamba_step(states[after], x[row], dt[row, :, 0], decay[:, 0, 0], inward[row], outward[row]) + skip * x[row]
        )


def export_checkpoints(_, checkpoint, *, raw_qkv, conv_state, cu_seqlens, recurrent_rows, **recurrent):
    for row, (block, offset) in enumerate(zip(checkpoint.state_indices, checkpoint.checkpoint_offsets, strict=True)):
        if block > 0 and offset > 0:
            end = cu_seqlens[row] + offset
            conv_state[block] = raw_qkv[end - conv_state.shape[-1] : end].T
            recurrent["recurrent_state"][block] = recurrent["recurrent_checkpoint"][recurrent_rows[row]]
