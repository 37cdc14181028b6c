"""The histogram, the kernels, input checks, the byte format and the accumulator protocol."""
