"""The worker class that installs the kernels of cpu_kernels.py."""

import cpu_kernels
import torch
from vllm import _cpu_ops
from vllm.model_executor.layers.mamba import checkpoint
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.v1.worker.cpu_worker import CPUWorker

for name, kernel in vars(cpu_kernels).items():
    if name.startswith("cpu_") or "_cpu" in name:
        setattr(_cpu_ops, name, kernel)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
checkpoint.MambaPrefillCheckpointExporter.export = cpu_kernels.export_checkpoints


class Worker(CPUWorker):
    pass
