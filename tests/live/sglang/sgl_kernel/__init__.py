"""Stands in for SGLang's compiled kernels, which have no build for the CPU on the package index.

SGLang imports many of them, but a small model on its PyTorch paths calls only the copies in `kvcacheio`.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **options):
        raise NotImplementedError(f"the kernel {name} has no stand-in")

    return missing
