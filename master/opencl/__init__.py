"""OpenCL's objects, which serve the programs that `clspan run` starts. `driver/` is their half."""
