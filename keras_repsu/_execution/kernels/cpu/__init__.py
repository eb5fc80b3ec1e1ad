"""CPU kernels, generated from a pass with llvmlite.

XLA on a CPU writes the operand of each per-channel sum to memory, and `torch.compile`
needs a C++ compiler and many seconds. A generated loop has neither cost.
"""

from keras_repsu._execution.kernels.cpu.runner import has_kernel, run_pass
from keras_repsu._execution.kernels.cpu.threads import read_thread_limit

__all__ = ["has_kernel", "read_thread_limit", "run_pass"]
