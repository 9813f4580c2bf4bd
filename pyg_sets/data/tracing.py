"""Whether a program is being traced for ``torch.export``."""

import torch


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Torch's own answer, taken outside the trace: inside ``torch.compile``, 2.11 says yes."""
    return torch.compiler.is_exporting()
