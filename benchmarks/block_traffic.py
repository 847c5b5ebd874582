"""The bytes that move between an XL block's matrix products in a training step, with and without --fused-kernels.

python -m benchmarks.block_traffic

A unit is one bf16 activation of all tokens. Inductor's kernels are counted as its Triton scheduler fuses them, and
ours by the tensors that they are given. Nothing runs, so no GPU is needed. It uses torch 2.13's internals.
"""

import functools
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.exc import InductorError
from torch.utils._pytree import tree_map_only

from benchmarks.timing import show
from testbed.kernel_launches import block_and_inputs, forward_and_backward, launches

BATCH = 16


class Scheduled(Exception):
    """Ends a compilation before it generates code."""


def inductors_bytes(block: Any, inputs: list[torch.Tensor]) -> int:
    sizes: list[int] = []

    def count(nodes: list[Any]) -> list[Any]:
        generated = [node for node in nodes if not node.is_extern() and type(node).__name__[:3] != "Nop"]
        sizes.extend(node.get_read_write_buffers_sizes() for node in generated)
        raise Scheduled

    def schedule(graph: Any, examples: Any, **options: Any) -> Any:
        results = torch.fx.map_arg(graph.graph.output_node().args[0], lambda node: node.meta["val"])
        try:
            compile_fx_inner(graph, examples, **options)
        except InductorError as error:
            if not isinstance(error.inner_exception, Scheduled):
                raise

        def allocate(_: list[Any]) -> Any:
            return tree_map_only(
                torch.Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype), results
            )

        allocate._boxed_call = True  # type: ignore[attr-defined]
        return allocate

    torch.compiler.reset()
    with config.patch(cpu_backend="triton", force_disable_caches=True, _post_fusion_custom_pass=count):
        compiled = torch.compile(block, fullgraph=True, backend=functools.partial(compile_fx, inner_compile=schedule))
        forward_and_backward(compiled, inputs)
    return sum(sizes)


def main() -> None:
    results = {}
    for name, fused in {"default": False, "--fused-kernels": True}.items():
        block, inputs = block_and_inputs("XL", BATCH, fused)
        unit = inputs[0].nbytes + inputs[1].nbytes
        arguments = [argument for each in (launches("XL", BATCH) if fused else ()) for argument in each.arguments]
        ours = sum(argument.nbytes for argument in arguments if isinstance(argument, torch.Tensor))
        theirs = inductors_bytes(block, inputs)
        results[name] = {"Inductor's": theirs / unit, "ours": ours / unit, "units": (theirs + ours) / unit}
    show(results)


if __name__ == "__main__":
    main()
