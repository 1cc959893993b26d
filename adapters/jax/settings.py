"""How XLA and JAX are set up in a worker."""

import hashlib
import os

import platformdirs

from dropbench.machine import processor

FLAGS = (
    # On one thread, XLA writes its own code for small products, which is twice as fast as a library call.
    "--xla_cpu_multi_thread_eigen=false",
    # That code wants tiles that fit in the registers. Unrolling it doubles the time to compile, and gains nothing.
    "--xla_backend_extra_options=xla_llvm_ir_gemm_tile_size=8:2:2*vectwidth,xla_cpu_disable_loop_unrolling",
    "--xla_cpu_prefer_vector_width=512",
)
OPTIONS = {
    "jax_cpu_enable_async_dispatch": False,  # programs run in the caller's thread
    "jax_default_matmul_precision": "highest",  # no TF32
    "jax_threefry_partitionable": False,  # the generator then uses both of the words that it computes
    "jax_persistent_cache_min_compile_time_secs": 0,
    "jax_compilation_cache_max_size": 50_000_000,
}


def cache_folder() -> str:
    """Where workers share compiled programs. A home folder may serve machines with different processors."""
    return str(
        platformdirs.user_cache_path("dropbench") / f"xla-{hashlib.sha256(processor().encode()).hexdigest()[:8]}"
    )


def prepare_xla() -> None:
    """Before JAX is imported."""
    os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])
    os.environ["NPROC"] = "1"  # the size of XLA's pools of threads
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the first worker takes all of a GPU's memory
