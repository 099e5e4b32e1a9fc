"""The worker class that installs the kernels of cpu_kernels.py."""

import cpu_kernels
import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

for name, kernel in vars(cpu_kernels).items():
    if name.startswith("cpu_") or "_cpu" in name:
        setattr(_cpu_ops, name, kernel)
torch.ops._C.init_cpu_memory_env = lambda nodes: None


class Worker(CPUWorker):
    pass
