"""A small tracing compiler, which turns Python into machine code through LLVM."""
