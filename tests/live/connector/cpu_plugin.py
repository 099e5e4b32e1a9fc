"""The entry point that names the platform. vLLM calls it before its own platform classes can be imported."""


def platform():
    return "cpu_kernels.Platform"
