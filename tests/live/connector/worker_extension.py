"""Two methods that the checks call in vLLM's workers, through POST /collective_rpc."""

import zlib

import torch


class Extension:
    @torch.inference_mode()
    def draw_weights(self):
        """vLLM's dummy weights are so small that the output ignores the prompt. These are the same in every run."""
        for name, weight in self.model_runner.model.named_parameters():
            dice = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            if name.endswith(".A"):
                weight.uniform_(-0.02, -0.002, generator=dice)  # A Mamba state then remembers hundreds of tokens.
            elif name.endswith("bias"):
                weight.zero_()
            elif weight.dim() == 1:
                weight.fill_(0 if "Gemma" in type(self.model_runner.model).__name__ else 1)  # Gemma's norms add the 1.
            else:
                spread = 1 if "embed" in name else (2 if "lm_head" in name else 1) * weight.shape[-1] ** -0.5
                weight.normal_(0, spread, generator=dice)

    @torch.inference_mode()
    def overwrite_kv(self):
        """A reset leaves the old bytes where they were, so a load that copied nothing could otherwise pass."""
        growing = getattr(self.model_runner, "extensible_kv_cache", None)  # Only a part of its tensors is mapped.
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            cache = getattr(layer, "kv_cache", ())
            for tensor in [cache] if torch.is_tensor(cache) else cache:
                tensor[: growing.num_committed_blocks if growing else None].fill_(3)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
