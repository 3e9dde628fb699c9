"""Compile one module's kernels to an object file: `python -m tunesmith.cpu_kernels MODULE FILE`.

A kernel is a function `(begin, end, scratch, *arguments)` that does some of a job's items. Its
entry point is a task for torch's `parallel_for`, whose range counts workers. Numba's own variables
NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say which CPU it is for.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, cast

from llvmlite import binding
from numba import config, int64, types

from tunesmith.cpu_kernels import SCRATCH_WORDS
from tunesmith.cpu_kernels.intrinsics import FEATURES, POINTER, swap_float_mode
from tunesmith.cpu_kernels.vectors import inlined, parameter_types

# A denormal costs x86 a hundred cycles, and the tail of a softmax is full of them.
_WITHOUT_DENORMALS = 0x9FC0


# Numba's functions return a status, and first take the places for a result and an exception. No
# kernel raises, so this C function ignores all three. That of `cfunc` would call Python.
_ENTRY = """
declare i32 @"{task}"(i64*, i64*, i64, i64, i8*)
define void @{name}(i64 %first, i64 %last, i8* %job) {{
    %result = alloca i64
    %exception = alloca i64
    call i32 @"{task}"(i64* %result, i64* %exception, i64 %first, i64 %last, i8* %job)
    ret void
}}"""


def entry_point(kernel: Callable[..., None]) -> Any:
    """The LLVM module of a kernel, which exports it under its own name."""
    job_type = types.Tuple([int64, int64, POINTER, types.Tuple(parameter_types(kernel)[3:])])
    run = inlined(kernel)

    def task(first: int, last: int, job: Annotated[Any, types.CPointer(job_type)]) -> None:
        items, workers, scratch, arguments = job[0]
        begin, end = first * items // workers, last * items // workers
        mode = swap_float_mode(_WITHOUT_DENORMALS)
        run(begin, end, scratch + first * SCRATCH_WORDS, *arguments)
        swap_float_mode(mode)

    (result,) = cast(Any, inlined(task)).overloads.values()
    module = binding.parse_assembly(result.library.get_llvm_str())
    entry = _ENTRY.format(task=result.fndesc.mangled_name, name=kernel.__name__)
    module.link_in(binding.parse_assembly(entry))
    return module


def main(name: str, path: str) -> None:
    """Numba would optimise a function again for each of its callers, so that is done here, once."""
    kernels = import_module(f"{__package__}.{name}").KERNELS
    module, *others = map(entry_point, kernels)
    for other in others:
        module.link_in(other)
    exported = {kernel.__name__ for kernel in kernels}
    for symbol in (*module.functions, *module.global_variables):
        if not (symbol.is_declaration or symbol.name in exported):
            symbol.linkage = "internal"
    target = binding.Target.from_triple(module.triple)
    machine = target.create_target_machine(config.CPU_NAME or "", FEATURES, opt=3, jit=True)
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    if calls := [f.name for f in module.functions if f.is_declaration and "llvm." not in f.name]:
        raise RuntimeError(f"a kernel needs Python or Numba at run time: {calls}")
    Path(path).write_bytes(machine.emit_object(module))


if __name__ == "__main__":
    main(*sys.argv[1:])
