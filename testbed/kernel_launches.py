"""The launches of our Triton kernels in one block's forward and backward pass, found without running them.

python -m testbed.kernel_launches       # compiles them for sm_80 and sm_90, which needs no GPU
"""

import contextlib
import json
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from common.defaults import PRESETS
from common.kernels import gelu, heads, launch, residual
from common.models import fused_block
from common.models.dit import DiTConfig
from common.models.dit_block import Block

PICTURE, TEXT = 256, 32  # tokens


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


def block_and_inputs(preset: str, batch: int, fused: bool) -> tuple[Block, list[Tensor]]:
    """In bf16, on the default device."""
    config = DiTConfig(**PRESETS[preset])  # type: ignore[arg-type]
    block = Block(config.hidden_size, config.num_attention_heads, config.mlp_width_ratio, last=False).bfloat16()
    block.fused = fused_block.run if fused else None
    streams = [torch.zeros(batch, rows, config.hidden_size).bfloat16().requires_grad_() for rows in (PICTURE, TEXT, 6)]
    rope = torch.zeros(1, PICTURE, 2, config.hidden_size // config.num_attention_heads)
    return block, [*streams, rope, torch.zeros(batch, 1, 1, PICTURE + TEXT).bfloat16()]


def forward_and_backward(block: Any, inputs: list[Tensor]) -> None:
    outputs = block(*inputs)
    torch.autograd.backward(outputs, list(map(torch.zeros_like, outputs)))


def launches(preset: str, batch: int) -> list[Launch]:
    found = []

    def note(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        found.append(Launch(kernel, arguments, constants))

    with contextlib.ExitStack() as stack, torch.device("meta"):
        for module in (gelu, heads, residual):
            stack.enter_context(mock.patch.object(module, "launch", note))
        forward_and_backward(*block_and_inputs(preset, batch, fused=True))
    return found


def compile_for(capability: int, each: Launch) -> Any:
    """Specialised on the arguments as a launch would be. It uses Triton 3.7's internals."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend = triton.compiler.make_backend(target)
    given = each.constants | {"num_warps": launch.WARPS}
    bind = create_function_from_signature(each.kernel.signature, each.kernel.params, backend)
    options, *source = each.kernel._pack_args(backend, given, *bind(*each.arguments, **given))
    return triton.compile(triton.compiler.ASTSource(each.kernel, *source), target, vars(options))


if __name__ == "__main__":
    for each in launches("XL", 2):
        for capability in (80, 90):
            compiled = compile_for(capability, each)
            name = f"{each.kernel.module}.{each.kernel.__name__}"
            print(json.dumps([name, capability, len(compiled.asm["cubin"]), compiled.src.signature]))
