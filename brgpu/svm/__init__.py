"""Support vector machines: one dual solver, and the kernels it is used with."""
